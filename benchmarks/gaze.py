"""Measures how far an aligned crop shifts when only the gaze direction changes.

Usage: python -m benchmarks.gaze DATASET
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from eyepoint import Face, Locator
from eyepoint.aligning import Aligner
from eyepoint.alignment.presets import PRESETS
from eyepoint.datasets.discovery import read_dataset
from eyepoint.datasets.metrics import get_eye_pair
from eyepoint.evaluation.tables import format_table
from eyepoint.imaging.pyramid import GrayImage

_GAZE_SHIFT_EYE_DISTANCES = 0.08  # To each side, which is a rotation of about 25 degrees.
_CROP_SIDE_PIXELS = 256
_CROP_EYE_DISTANCE_PIXELS = 80
_DATASET_STRIDE = 10
_MIN_OPENNESS = 0.2
_UPPER_APERTURE_FRACTION = 0.65  # The part of the eyelid aperture that lies above the corners.
_SCLERA_PERCENTILE = 65
_CORNER_SHADING_FRACTION = 0.3


def shift_irises(gray: GrayImage, face: Face, shift: float) -> GrayImage:
    """Return `gray` with both irises moved by `shift` eye distances, behind unchanged eyelids.

    Points are complex numbers x + iy in image pixels, and each mask has the shape of `gray`.
    """
    rows, columns = np.indices(gray.shape)
    pixel_centers = columns + 0.5 + (rows + 0.5) * 1j
    offset = shift * get_eye_pair(face).eye_vector
    translation = np.array([[1, 0, offset.real], [0, 1, offset.imag]])
    translated = cv2.warpAffine(gray, translation, gray.shape[::-1])
    output = gray.astype(float)
    for eye, inward_sign in ((face.right_eye, 1), (face.left_eye, -1)):
        assert eye.inner_corner and eye.outer_corner and eye.openness and eye.iris_radius
        pupil = complex(eye.x, eye.y)
        inner_corner = complex(eye.inner_corner.x, eye.inner_corner.y)
        outer_corner = complex(eye.outer_corner.x, eye.outer_corner.y)
        half_width = (inner_corner - outer_corner) / 2 * inward_sign
        # In eye coordinates, the corners are at -1 and 1, and each eyelid is a parabola.
        eye_coordinates = (pixel_centers - (inner_corner + outer_corner) / 2) / half_width
        aperture = 2 * eye.openness * (1 - eye_coordinates.real**2)
        eyelid_distance = np.minimum(
            eye_coordinates.imag + _UPPER_APERTURE_FRACTION * aperture,
            (1 - _UPPER_APERTURE_FRACTION) * aperture - eye_coordinates.imag,
        )
        aperture_mask = (eyelid_distance * abs(half_width) + 0.5).clip(0, 1) * (aperture > 0)
        # The old iris is erased with a margin of one pixel, to remove its blurred edge.
        old_iris_mask = np.clip(eye.iris_radius + 1.5 - abs(pixel_centers - pupil), 0, 1)
        new_iris_mask = np.clip(eye.iris_radius + 0.5 - abs(pixel_centers - pupil - offset), 0, 1)
        sclera_pixels = gray[(aperture_mask > 0.5) & (old_iris_mask < 1)]
        shading = 1 - _CORNER_SHADING_FRACTION * eye_coordinates.real**2
        sclera = np.percentile(sclera_pixels, _SCLERA_PERCENTILE) * shading
        eyeball = output + (sclera - output) * old_iris_mask
        eyeball += (translated - eyeball) * new_iris_mask
        output += (eyeball - output) * aperture_mask
    return output.astype(np.uint8)


def measure_crop_shifts(locator: Locator, gray: GrayImage, face: Face) -> dict[str, float]:
    """Return each alignment's shift between a left and a right gaze, in pixels of the crop."""
    left_gaze, right_gaze = (
        locator.locate(shift_irises(gray, face, shift)).faces[0]
        for shift in (-_GAZE_SHIFT_EYE_DISTANCES, _GAZE_SHIFT_EYE_DISTANCES)
    )
    pupil_shift = (
        abs(get_eye_pair(left_gaze).midpoint - get_eye_pair(right_gaze).midpoint)
        / face.eye_distance
    )
    crop_shifts = {"pupil-aligned baseline": pupil_shift * _CROP_EYE_DISTANCE_PIXELS}
    midpoint = get_eye_pair(face).midpoint
    for preset in PRESETS:
        aligner = Aligner(preset, _CROP_SIDE_PIXELS)
        left_matrix = np.reshape(aligner.transform(left_gaze), (2, 3))
        right_matrix = np.reshape(aligner.transform(right_gaze), (2, 3))
        displacement = (left_matrix - right_matrix) @ (midpoint.real, midpoint.imag, 1)
        crop_shifts[preset] = float(np.linalg.norm(displacement))
    return crop_shifts


def main(dataset_directory: str) -> None:
    locator = Locator()
    samples = []
    for record in read_dataset(Path(dataset_directory))[::_DATASET_STRIDE]:
        gray = record.load_pyramid().get_upright_pixels()
        for face in locator.locate(gray).faces[:1]:
            if min(eye.openness or 0 for eye in (face.right_eye, face.left_eye)) > _MIN_OPENNESS:
                samples.append(measure_crop_shifts(locator, gray, face))
    rows = []
    for alignment in samples[0]:
        shifts = [sample[alignment] for sample in samples]
        rows.append([alignment, len(shifts), *np.percentile(shifts, (50, 90)).round(1)])
    header = [f"{_CROP_SIDE_PIXELS} px crop", "faces", "median shift, px", "90th percentile, px"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
