"""`eyepoint stress`: the robustness of the served models, measured on the validation split."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from pathlib import Path
from random import Random
from typing import NamedTuple, cast

import numpy as np

from eyepoint.datasets import calibration_samples, corruptions, metrics, mosaics
from eyepoint.datasets.dataset import Dataset, FaceSample
from eyepoint.datasets.discovery import read_dataset
from eyepoint.datasets.eye_states import is_closed
from eyepoint.datasets.labels import DEMOGRAPHIC_COLUMNS
from eyepoint.datasets.metrics import compute_eye_errors, compute_percentage, get_eye_pair
from eyepoint.detection.detector import compute_default_min_eye_distance
from eyepoint.evaluation.accuracy import predict_faces
from eyepoint.evaluation.tables import format_table
from eyepoint.imaging.geometry import EyePair, Side
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.pipeline.image_pipeline import Pipeline
from eyepoint.results import Eye, Face, Method

_HIT_THRESHOLD_EYE_DISTANCES = 0.10
_INITIAL_OFFSET_EYE_DISTANCES = 0.1
_MIN_VISIBLE_EYE_CONFIDENCE = 0.5
_EYE_SHAPE_OUTPUTS = {"openness", "iris_radius", "inner_corner", "outer_corner"}
_MOSAIC_COLUMN_COUNT = 4
_MOSAIC_FACE_COUNT = 12
_MOSAIC_CELL_PIXELS = 150

type _Row = list[object]
type _LabeledImage = tuple[Pyramid, list[EyePair]]


class _Section(NamedTuple):
    title: str
    header: list[str]
    rows: list[_Row]


class StressSuite:
    """Runs each robustness measurement on one split of the datasets in `directories`."""

    def __init__(
        self, pipeline: Pipeline, directories: Sequence[Path], split: str = "validation"
    ) -> None:
        self._pipeline = pipeline
        self._detector = pipeline.detector
        self._localizers = pipeline.localizers
        self._methods = cast(list[Method], list(self._localizers))
        # Several measurements use the unmodified images, and some images have several faces.
        self._predict_faces_cached = cache(partial(predict_faces, pipeline))
        records = [record for directory in directories for record in read_dataset(directory)]
        self._dataset = Dataset([record for record in records if record.split == split])
        human_labeled = [sample for sample in self._dataset.faces if sample.label.is_human_labeled]
        self._reference_samples = human_labeled or self._dataset.faces

    def iter_sections(self) -> Iterator[str]:
        """Yield the title and table of each measurement as soon as it is finished."""
        for measure_section in (
            self._measure_corruptions,
            self._measure_multi_face_images,
            self._measure_false_positives,
            self._measure_calibration,
            self._measure_offset_initialization,
            self._measure_eye_shape,
            self._measure_demographic_groups,
        ):
            section = measure_section()
            yield f"{section.title}\n\n{format_table(section.header, section.rows)}"

    def _measure_corruptions(self) -> _Section:
        rows: list[_Row] = []
        for row_name, apply_corruption in corruptions.CORRUPTIONS_BY_ROW_NAME.items():
            rng = Random(0)
            errors = []
            for sample in self._reference_samples:
                corrupted = apply_corruption(sample.pyramid, sample.label.eyes, rng)
                predictions = self._predict_eye_pairs(Pyramid(corrupted.gray))
                errors.append(compute_eye_errors(predictions, corrupted.eyes))
            rows.append([row_name, *_summarize_errors(errors)])
        title = "Corruptions of faces that people labeled, with the default method."
        return _Section(title, ["case", "faces", "found", "e<=0.1"], rows)

    def _measure_multi_face_images(self) -> _Section:
        real_images = [
            (image.pyramid, [sample.label.eyes for sample in image.faces])
            for image in self._dataset.images
            if len(image.faces) > 1
        ]
        rows: list[_Row] = [
            ["pasted", *self._score_multi_face_images(self._build_mosaics())],
            ["real", *self._score_multi_face_images(real_images)],
        ]
        title = (
            f"Mosaics of {_MOSAIC_FACE_COUNT} faces, and real images with several labeled faces. "
            "Faces below the default minimum eye distance are excluded."
        )
        return _Section(title, ["photos", "faces", "found", "e<=0.1", "reported twice"], rows)

    def _build_mosaics(self) -> list[_LabeledImage]:
        rng = Random(0)
        shuffled = rng.sample(self._reference_samples, len(self._reference_samples))
        faces = [(sample.pyramid, sample.label.eyes) for sample in shuffled]
        images = []
        for batch in batched(faces, _MOSAIC_FACE_COUNT, strict=False):
            pixels, labels = mosaics.build_mosaic(
                batch, _MOSAIC_COLUMN_COUNT, _MOSAIC_CELL_PIXELS, rng
            )
            images.append((Pyramid(pixels), labels))
        return images

    def _score_multi_face_images(self, images: list[_LabeledImage]) -> _Row:
        """Return the cells of `_summarize_errors`, and the number of faces detected repeatedly."""
        errors = []
        duplicate_count = 0
        for pyramid, labels in images:
            predictions = self._predict_eye_pairs(pyramid)
            min_eye_distance = compute_default_min_eye_distance(pyramid.width, pyramid.height)
            for label in labels:
                if abs(label.eye_vector) >= min_eye_distance:
                    errors.append(compute_eye_errors(predictions, label))
                    matches = [
                        metrics.find_match_index([eyes], label) is not None for eyes in predictions
                    ]
                    duplicate_count += sum(matches) > 1
        return [*_summarize_errors(errors), duplicate_count]

    def _measure_false_positives(self) -> _Section:
        has_detection = [
            bool(self._predict_eye_pairs(image.pyramid))
            for image in self._dataset.background_images
        ]
        return _Section(
            "False positives on images that contain no face.",
            ["photos", "with a face reported", "%"],
            [[len(has_detection), sum(has_detection), compute_percentage(has_detection)]],
        )

    def _measure_calibration(self) -> _Section:
        rows: list[_Row] = []
        for method in self._methods:
            localizer = self._localizers[method]
            samples = list(
                calibration_samples.iter_calibration_samples(
                    self._dataset, self._detector, localizer, seed=0
                )
            )
            hit_rate = compute_percentage(
                [sample.error <= metrics.MAX_HIT_ERROR_EYE_DISTANCES for sample in samples]
            )
            error = round(
                calibration_samples.compute_localizer_calibration_error(localizer, samples), 3
            )
            rows.append([method, len(samples), hit_rate, error, self._score_occlusions(method)])
        title = (
            "Confidence calibration on unmodified, blurred, dark, small and occluded eyes, "
            "and detection of an occluded eye."
        )
        header = ["method", "eyes", "e<=0.05", "calibration error", "covered eye told, %"]
        return _Section(title, header, rows)

    def _score_occlusions(self, method: Method) -> float:
        """Occlude one eye of each face, and return the percentage where only it loses confidence.

        A missed face counts as a failure.
        """
        rng = Random(0)
        outcomes = []
        for sample in self._reference_samples:
            occluded = corruptions.occlude_eye(sample.pyramid, sample.label.eyes, rng)
            faces = predict_faces(self._pipeline, Pyramid(occluded.gray), method)
            face = metrics.find_matching_face(faces, occluded.eyes)
            outcomes.append(
                face is not None and _is_occlusion_detected(face, occluded.occluded_side)
            )
        return compute_percentage(outcomes)

    def _measure_offset_initialization(self) -> _Section:
        """Measure how much each localizer depends on the face detector's eye estimates."""
        rows: list[_Row] = []
        for method in self._methods:
            localizer = self._localizers[method]
            rng = Random(0)
            errors: list[float] = []
            for sample in self._reference_samples:
                eyes = sample.eyes
                quarter_turns = rng.uniform(0, 4)
                offset = _INITIAL_OFFSET_EYE_DISTANCES * eyes.eye_vector * 1j**quarter_turns
                initial_eyes = EyePair(eyes.right + offset, eyes.left + offset)
                (detection,) = self._detector.refinement_network.predict_faces(
                    sample.pyramid, [eyes]
                )
                rois = localizer.build_rois(replace(detection, eyes=initial_eyes))
                right, left = localizer(sample.pyramid, rois)
                errors += compute_eye_errors([EyePair(right.point, left.point)], eyes)
            hit_rate = compute_percentage(np.array(errors) <= metrics.MAX_HIT_ERROR_EYE_DISTANCES)
            rows.append([method, len(errors), hit_rate, _compute_rounded_median(errors)])
        title = (
            f"Each localizer, initialized {_INITIAL_OFFSET_EYE_DISTANCES:g} eye distances "
            "from the pupil."
        )
        return _Section(title, ["method", "eyes", "e<=0.05", "median e"], rows)

    def _measure_eye_shape(self) -> _Section:
        errors_by_output: dict[str, list[float]] = defaultdict(list)
        closed_predictions_by_label: dict[str, list[bool]] = {"closed": [], "open": []}
        for sample, side, eye in self._predict_shape_labeled_eyes():
            is_labeled_closed = is_closed(sample.label, side)
            if is_labeled_closed is None:
                continue
            labeled_state = "closed" if is_labeled_closed else "open"
            closed_predictions_by_label[labeled_state].append(eye.state == "closed")
            for output, error in _compute_shape_errors(eye, sample, side).items():
                errors_by_output[output].append(error)
        rows: list[_Row] = [
            [f"{output}, median gap", len(errors), _compute_rounded_median(errors)]
            for output, errors in errors_by_output.items()
        ]
        for labeled_state, outcomes in closed_predictions_by_label.items():
            row_name = f"{labeled_state} eyes called closed, %"
            rows.append([row_name, len(outcomes), compute_percentage(outcomes)])
        title = (
            "Agreement of `net` with model-labelled eyelids, irises and eye corners. "
            "Lengths are in eye distances."
        )
        return _Section(title, ["measure", "eyes", "value"], rows)

    def _predict_shape_labeled_eyes(self) -> Iterator[tuple[FaceSample, Side, Eye]]:
        """Yield `net`'s prediction for each eye with eyelid labels, if it has shape outputs."""
        localizer = self._localizers.get("net")
        if not (localizer and _EYE_SHAPE_OUTPUTS.issubset(localizer.entry.outputs)):
            return
        for sample in self._dataset.faces:
            if "mp_right_lid_gap" not in sample.label.numeric_cells:
                continue
            faces = self._predict_faces_cached(sample.pyramid, "net")
            if face := metrics.find_matching_face(faces, sample.eyes):
                for side in Side:
                    yield sample, side, _get_eye(face, side)

    def _measure_demographic_groups(self) -> _Section:
        detected: dict[str, list[bool]] = defaultdict(list)
        predicted_open: dict[str, list[bool]] = defaultdict(list)
        for sample in self._dataset.faces:
            if not sample.label.demographics:
                continue
            faces = self._predict_faces_cached(sample.pyramid, self._pipeline.config.default_method)
            face = metrics.find_matching_face(faces, sample.label.eyes)
            open_sides = [side for side in Side if is_closed(sample.label, side) is False]
            open_eyes = [_get_eye(face, side) for side in open_sides] if face else []
            for group in ("all", *_get_group_names(sample)):
                detected[group].append(face is not None)
                predicted_open[group] += [eye.state == "open" for eye in open_eyes]
        rows: list[_Row] = []
        for group in sorted(detected):
            row: _Row = [group]
            worse_columns = []
            for column, outcomes in (("found", detected), ("called open", predicted_open)):
                row += [len(outcomes[group]), compute_percentage(outcomes[group])]
                if outcomes[group] and metrics.is_significantly_worse(
                    outcomes[group], outcomes["all"]
                ):
                    worse_columns.append(column)
            rows.append([*row, ", ".join(worse_columns)])
        title = (
            "Results by demographic group. A group trails if it is worse than the overall rate "
            "in a one-sided binomial test at p < 0.025."
        )
        header = ["group", "faces", "found", "open eyes", "called open", "trails in"]
        return _Section(title, header, rows)

    def _predict_eye_pairs(self, pyramid: Pyramid) -> list[EyePair]:
        return list(map(get_eye_pair, predict_faces(self._pipeline, pyramid)))


def _get_eye(face: Face, side: Side) -> Eye:
    return face.right_eye if side == Side.RIGHT else face.left_eye


def _get_group_names(sample: FaceSample) -> list[str]:
    groups = sample.label.demographics
    return [
        f"{attribute}: {groups[attribute]}"
        for attribute in DEMOGRAPHIC_COLUMNS
        if attribute in groups
    ]


def _is_occlusion_detected(face: Face, occluded_side: Side | None) -> bool:
    """Return True if the occluded eye has low confidence and the other eye does not."""
    return all(
        (_get_eye(face, side).confidence < _MIN_VISIBLE_EYE_CONFIDENCE) == (side == occluded_side)
        for side in Side
    )


def _compute_shape_errors(eye: Eye, sample: FaceSample, side: Side) -> dict[str, float]:
    """Return the absolute error of each shape output, or nothing if the eye has no shape.

    Lengths are in eye distances.
    """
    if eye.openness is None or eye.iris_radius is None:
        return {}
    label = sample.label
    eye_distance = abs(sample.eyes.eye_vector)
    errors = {
        "openness": abs(eye.openness - label.numeric_cells[f"mp_{side}_lid_gap"]),
        "iris_radius": abs(eye.iris_radius - label.numeric_cells[f"mp_{side}_iris_r"])
        / eye_distance,
    }
    for corner_name in ("inner", "outer"):
        corner = getattr(eye, f"{corner_name}_corner")
        expected = label.get_point(f"mp_{side}_{corner_name}") or 0
        errors[f"{corner_name}_corner"] = abs(complex(corner.x, corner.y) - expected) / eye_distance
    return errors


def _compute_rounded_median(values: list[float]) -> float:
    return round(float(np.median(values)), 3)


def _summarize_errors(errors: list[tuple[float, float]]) -> _Row:
    """Return the face count, the percentage detected, and the worse eye's hit rate."""
    worse_errors = np.array([max(pair) for pair in errors])
    detection_rate = compute_percentage(np.isfinite(worse_errors))
    return [
        len(errors),
        detection_rate,
        compute_percentage(worse_errors <= _HIT_THRESHOLD_EYE_DISTANCES),
    ]
