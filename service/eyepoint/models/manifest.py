"""The schema of a model store's manifest, which `GET /models` also returns."""

import hashlib
from typing import Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, computed_field

FORMAT_VERSION = 2
MANIFEST_FILE_NAME = "manifest.json"
LANDMARK_PREFIX = "ipd-"
"""The model of a custom landmark is named `ipd-<landmark>`."""

_VERSION_HEX_DIGITS = 12
# The fields of a `ModelEntry` that affect predictions, and are therefore hashed into its version.
_VERSIONED_FIELDS = {"sha256", "window", "offset", "outputs", "columns", "thresholds", "confidence"}


class ModelWindow(BaseModel):
    """A model's roll-aligned input patch, in patch pixels. For a proposal network, the maximum."""

    width: PositiveInt
    height: PositiveInt
    eye_distance: PositiveFloat = Field(
        description="The eye distance in the patch. For a proposal network, the smallest face's."
    )
    stride: PositiveInt = Field(
        default=1, description="The distance between the cells of an output map."
    )


class ModelEntry(BaseModel):
    file: str = Field(pattern=r"^[\w-]+\.onnx$")
    sha256: str
    data: list[str] = Field(description="The directory names of the training datasets.")
    command: str = Field(description="The command that trains this model.")
    terms: str = Field(description="The terms of use that follow from the training data.")
    precision: Literal["float32", "int8"] = Field(
        default="float32", description="The numeric type of the model's arithmetic."
    )
    window: ModelWindow
    offset: tuple[float, float] | None = Field(
        default=None,
        description="The window's center, in eye distances from the midpoint of the eyes. "
        "Null for a proposal network, and for an eye localizer, which is centered on its eye.",
    )
    outputs: list[str] = Field(description="The names of the outputs that the model predicts.")
    columns: dict[str, tuple[int, int]] = Field(
        default={},
        description="The (start, stop) of each output, if the model's last tensor packs them all.",
    )
    thresholds: dict[str, float] = Field(
        default={}, description="The thresholds that were tuned for these weights."
    )
    confidence: dict[str, float] = Field(
        default={}, description="The logistic regression weights of the confidence, by feature."
    )
    accuracy: dict[str, dict[str, float]] = Field(
        default={}, description="The measured metrics, by dataset. Rates are percentages."
    )
    known_as: dict[str, str] = Field(
        default={},
        description="Maps the hash of a migrated, unmodified model to its original version.",
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def version(self) -> str:
        """A hash of every field that can affect the model's predictions."""
        version = compute_version_hash(self.model_dump_json(include=_VERSIONED_FIELDS))
        return self.known_as.get(version, version)


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    models: dict[str, ModelEntry] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def version(self) -> str:
        """The `model_version` of a result. It changes whenever any model's version does."""
        versions = sorted((name, entry.version) for name, entry in self.models.items())
        return compute_version_hash(str(versions))


def compute_version_hash(text: str) -> str:
    """Return a prefix of the SHA-256 of `text`, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()[:_VERSION_HEX_DIGITS]
