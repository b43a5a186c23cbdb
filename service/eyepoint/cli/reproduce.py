"""`eyepoint reproduce` runs the BioID experiment of the IPD or the ZEP paper."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument

from eyepoint.cli.setup import configure_allocator_for_tensors


def reproduce_paper(
    paper: Annotated[Literal["ipd", "zep"], Argument(description="The paper to reproduce.")],
    bioid: Annotated[
        Path,
        Argument(description="The BioID directory, with Viola-Jones face boxes in its labels.csv."),
    ],
    data: Annotated[
        list[Path] | None, Argument(description="For zep only: the training datasets.")
    ] = None,
) -> None:
    """Run a paper's protocol, as published and with eyepoint's changes. No weights are saved."""
    if (paper == "zep") != bool(data):
        raise typer.BadParameter("zep requires training datasets in data, and ipd accepts none.")
    from eyepoint.evaluation.tables import format_table
    from eyepoint.papers.ipd import experiment as ipd
    from eyepoint.papers.squares import ERROR_THRESHOLDS, ResultTable
    from eyepoint.papers.zep import experiment as zep
    from eyepoint.training.zep import fit_paper_perceptron

    def print_hit_rates(header: list[str], rates_by_variant: ResultTable) -> None:
        print(
            format_table(header, ([variant, *rates] for variant, rates in rates_by_variant.items()))
        )

    configure_allocator_for_tensors()
    if data:
        crop_rates, localization_rates = zep.run_experiment(bioid, data, fit_paper_perceptron)
        print_hit_rates(["zep, on crops", *zep.CLASSIFICATION_HEADER], crop_rates)
    else:
        localization_rates = ipd.run_experiment(bioid)
    print_hit_rates(
        [paper, *(f"e<={threshold:g}" for threshold in ERROR_THRESHOLDS)], localization_rates
    )
