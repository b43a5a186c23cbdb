"""Validation that runs before training, so that a bad input does not waste a long run."""

import tempfile
from pathlib import Path

from eyepoint.datasets import metrics
from eyepoint.datasets.dataset import FaceSample
from eyepoint.detection.detector import FaceDetector
from eyepoint.errors import DatasetError, ModelStoreError

_PROBE_BYTES = 2**20  # About the size of a model store.
_SWAP_CHECK_FACE_COUNT = 100
_MAX_SWAPPED_FRACTION = 0.05


def check_writable(directory: Path) -> None:
    """Raise `ModelStoreError` unless `directory` can be created and written. It is not created."""
    nearest_existing = next(
        path for path in (directory, *directory.absolute().parents) if path.exists()
    )
    try:
        with tempfile.TemporaryFile(dir=nearest_existing) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        raise ModelStoreError(f"{directory} cannot be written: {error.strerror}.") from error


def check_labels(faces: list[tuple[Path, FaceSample]], detector: FaceDetector) -> None:
    """Raise `DatasetError` for either common labeling error. Each path is that face's image.

    The errors are coordinates at another image scale, and right and left from the viewer's side.
    """
    for path, face in faces:
        _check_inside_image(path, face)
    _check_eye_order(faces[:: max(len(faces) // _SWAP_CHECK_FACE_COUNT, 1)], detector)


def _check_inside_image(path: Path, face: FaceSample) -> None:
    width, height = face.pyramid.width, face.pyramid.height
    midpoint = face.label.eyes.midpoint
    if not (0 <= midpoint.real <= width and 0 <= midpoint.imag <= height):
        raise DatasetError(
            f"{path} is {width}x{height} pixels, but the midpoint of its labeled eyes, "
            f"({midpoint.real:.0f}, {midpoint.imag:.0f}), is outside the image. "
            "Check whether the image was resized after labeling."
        )


def _check_eye_order(faces: list[tuple[Path, FaceSample]], detector: FaceDetector) -> None:
    """A label is swapped if its eye vector points against that of the matching detection."""
    swapped_paths = []
    for path, face in faces:
        detected_eyes = [detection.eyes for detection in detector.detect_faces(face.pyramid)]
        index = metrics.find_match_index(detected_eyes, face.label.eyes)
        if (
            index is not None
            and (detected_eyes[index].eye_vector / face.label.eyes.eye_vector).real < 0
        ):
            swapped_paths.append(path)
    if len(swapped_paths) > _MAX_SWAPPED_FRACTION * len(faces):
        raise DatasetError(
            f"Right and left are swapped on {len(swapped_paths)} of {len(faces)} sampled faces, "
            f"for example in {swapped_paths[0]}. right_x and right_y must be the person's own "
            "right eye, which is on the left of an upright image."
        )
