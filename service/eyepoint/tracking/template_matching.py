"""Small face templates, for tracking a face between verifications and comparing appearance.

Verifying every frame instead takes about 1.2 times as long on ZJU. Fast motion gains nothing.
"""

import math
from functools import cache, cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from eyepoint.imaging.geometry import FACE_CENTER_OFFSET, EyePair, PatchSpec
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.tracking.config import TemplateConfig


class _MotionSolver(NamedTuple):
    """The part of the Lucas-Kanade step that depends only on the template."""

    projection: NDArray[np.float32]
    """(8, pixels): the Jacobian's pseudoinverse, stacked on the transposed Jacobian."""
    max_squared_residual: float


class FaceTemplate:
    """A roll-aligned grayscale patch of the face at `roi`."""

    def __init__(self, pyramid: Pyramid, roi: EyePair, config: TemplateConfig) -> None:
        self._config = config
        self._patch_spec = PatchSpec(
            config.side_pixels, config.side_pixels, config.eye_distance_pixels
        )
        self._pixels = self._extract_patch(pyramid, roi)

    def find_roi(self, pyramid: Pyramid, predicted_roi: EyePair) -> EyePair | None:
        """Return the template's ROI in a later frame, or None if it has changed or moved too far.

        This is one Lucas-Kanade step from `predicted_roi`, for a similarity transform.
        """
        projection, max_squared_residual = self._motion_solver
        difference = (self._pixels - self._extract_patch(pyramid, predicted_roi)).ravel()
        projected = (projection @ difference).tolist()
        motion, gradient = projected[:4], projected[4:]
        squared_residual = difference @ difference - math.sumprod(motion, gradient)
        if squared_residual > max_squared_residual:
            return None
        x, y, scale_change, rotation = motion
        translation, deformation = complex(x, y), complex(scale_change, rotation)
        if abs(translation) + abs(deformation) > self._config.max_motion_eye_distances:
            return None
        eye_vector = predicted_roi.eye_vector * (1 + deformation)
        face_center = predicted_roi.get_point_at(FACE_CENTER_OFFSET + translation)
        return EyePair.from_midpoint(face_center - FACE_CENTER_OFFSET * eye_vector, eye_vector)

    def compute_correlation(self, template: FaceTemplate) -> float:
        """Return the normalized correlation of the whole templates, or of their best half.

        The halves allow a match when a hand occludes the rest of the face.
        """
        first, second = self._pixels, template._pixels
        center = self._config.side_pixels // 2
        halves = np.s_[:center], np.s_[center:], np.s_[:, :center], np.s_[:, center:]
        best_half = max(_correlate_patches(first[half], second[half]) for half in halves)
        return max(
            _correlate_patches(first, second), best_half - self._config.half_penalty_correlation
        )

    def _extract_patch(self, pyramid: Pyramid, roi: EyePair) -> NDArray[np.float32]:
        spec = self._patch_spec
        transform = spec.build_transform(roi, FACE_CENTER_OFFSET)
        return pyramid.warp_patch_fast(transform, spec.width, spec.height).astype(np.float32)

    @cached_property
    def _motion_solver(self) -> _MotionSolver:
        config, pixels = self._config, self._pixels
        # Central differences, in gray levels per eye distance.
        scale = config.eye_distance_pixels / 2
        x_gradient = cv2.Sobel(pixels, -1, 1, 0, ksize=1, scale=scale)
        y_gradient = cv2.Sobel(pixels, -1, 0, 1, ksize=1, scale=scale)
        y, x = _build_coordinate_grid(config.side_pixels, config.eye_distance_pixels)
        scale_gradient = x * x_gradient + y * y_gradient
        rotation_gradient = x * y_gradient - y * x_gradient
        gradients = x_gradient, y_gradient, scale_gradient, rotation_gradient
        jacobian = np.array(gradients).reshape(len(gradients), -1)
        # For a flat template, the inverse is zero, and so is every estimated motion.
        _, inverse_hessian = cv2.invert(jacobian @ jacobian.T, flags=cv2.DECOMP_CHOLESKY)
        min_gray, max_gray, _, _ = cv2.minMaxLoc(pixels)
        max_rms_residual = config.max_residual_contrast_ratio * (max_gray - min_gray)
        return _MotionSolver(
            projection=np.concatenate((inverse_hessian @ jacobian, jacobian)),
            max_squared_residual=max_rms_residual**2 * pixels.size,
        )


@cache
def _build_coordinate_grid(side_pixels: int, eye_distance_pixels: float) -> NDArray[np.float32]:
    """Return (2, side, side): each pixel's y and x from the patch's center, in eye distances."""
    indices = np.indices((side_pixels, side_pixels), np.float32)
    return np.asarray((indices + 0.5 - side_pixels / 2) / eye_distance_pixels, np.float32)


def _correlate_patches(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    return float(cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED).item())
