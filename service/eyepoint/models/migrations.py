"""Converts a format 1 manifest to the current format, in memory. No file is changed.

Format 1 did not store a model's window, output order or thresholds, because eyepoint 0.1.0 had them
hard-coded. They are recorded here with that version's values, and must never change.
`detection.config.Thresholds` explains the keys of the entry `verifier`.
"""

from typing import Any

from pydantic import BaseModel

from eyepoint.models.manifest import LANDMARK_PREFIX, Manifest, ModelEntry, compute_version_hash

_COMMON_FEATURE_NAMES = ["bias", "moved", "smallness", "finder_log_error", "covered"]
_IPD_COLUMNS = {"point": (0, 2), "score": (2, 3), "lead": (3, 4)}
# In pixels. "sharp" is the eye distance at which the localizers have full resolution, and "large"
# is the one above which more resolution no longer raises the confidence.
_EYE_DISTANCE_THRESHOLDS = {"sharp": 56, "large": 64}
_DISABLED = 10**6  # No logit or size ratio reaches this, so it turns off a rule that 0.1.0 lacked.
_IMPLIED_FIELDS: dict[str, dict[str, Any]] = {
    "proposals": {
        "window": {"width": 512, "height": 512, "eye_distance": 5.5, "stride": 8},
        "columns": {"face": (0, 1), "middle": (1, 3), "log_size": (3, 4), "roll": (4, 5)},
        "thresholds": {"level_ratio": 4},
    },
    "verifier": {
        "window": {"width": 40, "height": 40, "eye_distance": 16},
        "offset": (0, 0.3),
        "columns": {
            "face": (0, 1),
            "right_eye": (1, 3),
            "left_eye": (3, 5),
            "covered": (5, 7),
            "log_error": (7, 9),
        },
        "thresholds": {
            "proposed": -0.8,
            "proposed_in_harder_pass": -0.5,
            "likely": 0,
            "largest_weak": _DISABLED,
            "worth_a_second_look": -2.5,
            "worth_a_third_look": _DISABLED,
            "sure": 5,
            "accepted": 2,
            "accepted_in_harder_pass": 3.5,
            "convincing": 0,
            "settled": 0.2,
            "dim": 0,
            "long_shots": 6,
            "turned_tries": 32,
            "closer_tries": 6,
            "companion_size": 0.6,
            "small": 2.3,
            "small_alone": 2.3,
            "group_zoom": 1.5,
            "closer_zoom": 2,
            "turned_zoom": 1,
            "cheap_side": 25,
            "usual_area": 1000,
            "filling_area": 0,
            "size_tolerance": 1.1,
            "metered_range": 130,  # This and the next key apply only if training raises "dim".
            "metered_lightest": 190,
        },
    },
    "net": {
        "window": {"width": 40, "height": 32, "eye_distance": 56},
        "columns": {
            "point": (0, 2),
            "inner_corner": (2, 4),
            "outer_corner": (4, 6),
            "openness": (6, 7),
            "iris_radius": (7, 8),
            "covered": (8, 9),
            "log_error": (9, 10),
        },
        "thresholds": {"unsure": -2, **_EYE_DISTANCE_THRESHOLDS},
    },
    "ipd": {
        "window": {"width": 45, "height": 45, "eye_distance": 37.5},
        "columns": _IPD_COLUMNS,
        "thresholds": _EYE_DISTANCE_THRESHOLDS,
    },
    LANDMARK_PREFIX: {
        "window": {"width": 59, "height": 59, "eye_distance": 37.5},
        "columns": _IPD_COLUMNS,
        "thresholds": _EYE_DISTANCE_THRESHOLDS,
    },
    "zep": {
        "window": {"width": 103, "height": 103, "eye_distance": 112.5, "stride": 4},
        "columns": {"scores": (0, 9)},
        "thresholds": {"least_score": 0.05, **_EYE_DISTANCE_THRESHOLDS},
    },
}
# Format 1 stored the confidence weights as the list `calibration`, in this order.
_FEATURE_NAMES = {
    "net": [*_COMMON_FEATURE_NAMES, "log_error"],
    "ipd": [*_COMMON_FEATURE_NAMES, "score", "lead"],
    LANDMARK_PREFIX: [*_COMMON_FEATURE_NAMES, "score", "lead"],
    "zep": [*_COMMON_FEATURE_NAMES, "log_peak", "log_mass", "share_of_mass"],
}


class _Format1Entry(BaseModel, extra="allow"):
    sha256: str
    calibration: list[float] = []
    offset: tuple[float, float] | None = None


class _Format1Manifest(BaseModel):
    models: dict[str, _Format1Entry] = {}


def migrate_format_1(document: dict[str, Any]) -> Manifest:
    """Convert the parsed JSON of a format 1 manifest. Every model keeps its version."""
    manifest = Manifest()
    for name, old_entry in _Format1Manifest.model_validate(document).models.items():
        model_type = LANDMARK_PREFIX if name.startswith(LANDMARK_PREFIX) else name
        implied_fields = _IMPLIED_FIELDS[model_type]
        feature_names = _FEATURE_NAMES.get(model_type, ())
        derived_fields = {
            "outputs": list(implied_fields["columns"]),
            "confidence": dict(zip(feature_names, old_entry.calibration, strict=True)),
        }
        entry = ModelEntry.model_validate(old_entry.model_dump() | implied_fields | derived_fields)
        old_version = compute_version_hash(
            f"{old_entry.sha256}{old_entry.calibration}{old_entry.offset}"
        )
        entry.known_as = {entry.version: old_version}
        manifest.models[name] = entry
    return manifest
