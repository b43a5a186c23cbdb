"""The mapping between the fields of `Thresholds` and their keys in a manifest."""

from dataclasses import fields

import pytest

from eyepoint.detection.config import Thresholds

# The order is part of `model_version`.
STORED_KEYS = [
    "proposed",
    "proposed_in_harder_pass",
    "likely",
    "largest_weak",
    "worth_a_second_look",
    "sure",
    "accepted",
    "accepted_in_harder_pass",
    "convincing",
    "settled",
    "dim",
    "long_shots",
    "turned_tries",
    "closer_tries",
    "companion_size",
    "small",
    "small_alone",
    "group_zoom",
    "closer_zoom",
    "turned_zoom",
    "cheap_side",
    "usual_area",
    "filling_area",
    "worth_a_third_look",
    "worth_reframing",
]
OPTIONAL_KEY = "worth_reframing"
# Each value is distinct, and differs from the default of the optional key.
STORED_VALUES = {key: 100.0 + index for index, key in enumerate(STORED_KEYS)}


def exclude_key(excluded_key):
    return {key: value for key, value in STORED_VALUES.items() if key != excluded_key}


def test_every_stored_key_reaches_its_field():
    thresholds = Thresholds.from_manifest(STORED_VALUES)
    actual = {
        "proposed": thresholds.min_proposal_logit,
        "proposed_in_harder_pass": thresholds.min_fallback_proposal_logit,
        "likely": thresholds.strong_proposal_logit,
        "largest_weak": thresholds.max_weak_size_ratio,
        "worth_a_second_look": thresholds.min_refine_logit,
        "sure": thresholds.early_accept_logit,
        "accepted": thresholds.min_face_logit,
        "accepted_in_harder_pass": thresholds.min_fallback_face_logit,
        "convincing": thresholds.high_confidence_logit,
        "settled": thresholds.max_converged_shift,
        "dim": thresholds.underexposure_level,
        "long_shots": thresholds.weak_top_k,
        "turned_tries": thresholds.rotation_top_k,
        "closer_tries": thresholds.upscale_top_k,
        "companion_size": thresholds.min_weak_size_ratio,
        "small": thresholds.small_face_ratio,
        "small_alone": thresholds.single_small_face_ratio,
        "group_zoom": thresholds.group_upscale_factor,
        "closer_zoom": thresholds.upscale_factor,
        "turned_zoom": thresholds.rotation_scale_factor,
        "cheap_side": thresholds.rotation_scan_size,
        "usual_area": thresholds.max_prior_area,
        "filling_area": thresholds.min_prior_area,
        "worth_a_third_look": thresholds.min_second_refine_logit,
        "worth_reframing": thresholds.min_redetect_logit,
    }
    assert actual == STORED_VALUES
    assert len(fields(Thresholds)) == len(actual)


def test_round_trip_preserves_keys_values_and_order():
    actual = Thresholds.from_manifest(STORED_VALUES).to_manifest()
    assert list(actual.items()) == list(STORED_VALUES.items())


@pytest.mark.parametrize("key", exclude_key(OPTIONAL_KEY))
def test_missing_required_key_is_named_in_error(key):
    with pytest.raises(ValueError, match=f"'{key}'"):
        Thresholds.from_manifest(exclude_key(key))


def test_missing_optional_key_takes_default():
    assert Thresholds.from_manifest(exclude_key(OPTIONAL_KEY)).min_redetect_logit == 1


def test_keys_of_other_components_are_ignored():
    thresholds = Thresholds.from_manifest(STORED_VALUES | {"size_tolerance": 1.1})
    assert thresholds.to_manifest() == STORED_VALUES
