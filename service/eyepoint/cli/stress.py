"""`eyepoint stress` reports robustness on the validation split of the given datasets."""

from eyepoint.cli.options import DatasetPathsArgument, ModelStoreOption


def run_stress_tests(data: DatasetPathsArgument, model_store: ModelStoreOption = None) -> None:
    """Measure robustness, calibration, false positives and subgroups on the validation split."""
    from eyepoint.evaluation.stress import StressSuite
    from eyepoint.pipeline.image_pipeline import Pipeline

    with Pipeline.load(model_store) as pipeline:
        for section in StressSuite(pipeline, data).iter_sections():
            print(section, flush=True)
