"""Points, eye pairs, and the transforms between coordinate frames.

These conventions hold throughout eyepoint.

Points and vectors are complex numbers, x + yj, in pixels. The x axis points right and the y axis
points down. `abs(vector)` is a length, and `cmath.phase(vector)` is an angle that is positive
clockwise on screen. Multiplying by a complex number rotates and scales: `vector * 1j` is `vector`
rotated 90 degrees clockwise.

(0, 0) is the top-left corner of the top-left pixel, so the center of `pixels[row, column]` is
(column + 0.5, row + 0.5). Resizing an image therefore only multiplies its coordinates. OpenCV puts
pixel centers on integers instead, and `pyramid.build_warp_matrix` converts to that convention.

An `AffineTransform` maps from the output of a warp to its input, that is, from patch coordinates
to image coordinates. The same transform extracts a patch and maps a model's predictions back.

"Upright" coordinates are those of the image as a viewer displays it, and all results use them.
"Stored" coordinates index the decoded pixels, which may be rotated, mirrored or downscaled.

"Left" and "right" are the subject's own, so the right eye of an upright face has the smaller x.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple, Self

FACE_CENTER_OFFSET = 0.3j
"""The center of a face, as an offset for `EyePair.get_point_at`."""


class AffineTransform(NamedTuple):
    """An affine map from patch point (x, y) to image point `origin + x * x_basis + y * y_basis`."""

    origin: complex
    """The top-left corner of the patch, in image coordinates."""
    x_basis: complex
    """The image vector that corresponds to one patch pixel to the right."""
    y_basis: complex
    """The image vector that corresponds to one patch pixel down."""

    @classmethod
    def from_scale(cls, scale: float, origin: complex = 0j) -> Self:
        """Return an axis-aligned transform with `scale` image pixels per patch pixel."""
        return cls(origin, complex(scale), scale * 1j)

    @classmethod
    def from_exif_orientation(
        cls, orientation: int, stored_width: float, stored_height: float
    ) -> Self:
        """Return the transform from upright to stored coordinates for an EXIF `orientation`."""
        bottom_right = complex(stored_width, stored_height)
        top_right = bottom_right.real
        bottom_left = bottom_right.imag * 1j
        # Each comment says what a viewer does to the stored pixels.
        fields_by_orientation = {
            1: (0j, 1, 1j),  # Nothing.
            2: (top_right, -1, 1j),  # Flip horizontally.
            3: (bottom_right, -1, -1j),  # Rotate 180 degrees.
            4: (bottom_left, 1, -1j),  # Flip vertically.
            5: (0j, 1j, 1),  # Transpose.
            6: (bottom_left, -1j, 1),  # Rotate 90 degrees clockwise.
            7: (bottom_right, -1j, -1),  # Transpose and rotate 180 degrees.
            8: (top_right, 1j, -1),  # Rotate 90 degrees counterclockwise.
        }
        return cls(*fields_by_orientation[orientation])

    @property
    def coefficients(self) -> tuple[float, ...]:
        """The values (a, b, c, d, e, f) such that (x, y) maps to (ax + by + c, dx + ey + f)."""
        origin, x_basis, y_basis = self
        return x_basis.real, y_basis.real, origin.real, x_basis.imag, y_basis.imag, origin.imag

    def to_image(self, point: complex) -> complex:
        """Map `point` from patch coordinates to image coordinates."""
        return self.origin + self.x_basis * point.real + self.y_basis * point.imag

    def to_image_points(
        self, values: list[float], x_indices: Iterable[int | None]
    ) -> list[complex | None]:
        """Map the patch point (values[i], values[i + 1]) to the image for each i in `x_indices`.

        An index of None gives None.
        """
        origin, x_basis, y_basis = self
        return [
            None if i is None else origin + x_basis * values[i] + y_basis * values[i + 1]
            for i in x_indices
        ]

    def to_patch(self, point: complex) -> complex:
        """Map `point` from image coordinates to patch coordinates."""
        # This is Cramer's rule. The cross product of u and v is (u.conjugate() * v).imag.
        conjugate_offset = (point - self.origin).conjugate()
        determinant = (self.x_basis.conjugate() * self.y_basis).imag
        x_numerator = (conjugate_offset * self.y_basis).imag
        y_numerator = -(conjugate_offset * self.x_basis).imag
        return complex(x_numerator, y_numerator) / determinant

    def compute_inverse(self) -> AffineTransform:
        """Return the transform from image coordinates to patch coordinates."""
        origin = self.to_patch(0j)
        return AffineTransform(origin, self.to_patch(1 + 0j) - origin, self.to_patch(1j) - origin)

    def compose_transform(self, outer: AffineTransform) -> AffineTransform:
        """Return the transform that applies `self` first and `outer` second."""
        origin, x_basis, y_basis = self
        outer_origin, outer_x_basis, outer_y_basis = outer
        return AffineTransform(
            outer_origin + outer_x_basis * origin.real + outer_y_basis * origin.imag,
            outer_x_basis * x_basis.real + outer_y_basis * x_basis.imag,
            outer_x_basis * y_basis.real + outer_y_basis * y_basis.imag,
        )


def is_transposed(orientation: int) -> bool:
    """Return True if applying the EXIF `orientation` exchanges the width and the height."""
    return orientation > 4


class Side(StrEnum):
    """A side of the face, from the subject's point of view."""

    RIGHT = "right"
    LEFT = "left"

    @property
    def offset(self) -> complex:
        """The position of the eye on this side, as an offset for `EyePair.get_point_at`."""
        return -0.5 + 0j if self is Side.RIGHT else 0.5 + 0j

    @property
    def opposite(self) -> Side:
        return Side.LEFT if self is Side.RIGHT else Side.RIGHT


class EyePair(NamedTuple):
    """The two eye positions of a face, which define its position, scale and roll in an image."""

    right: complex
    left: complex

    @classmethod
    def from_midpoint(cls, midpoint: complex, eye_vector: complex) -> Self:
        return cls(midpoint - eye_vector / 2, midpoint + eye_vector / 2)

    @property
    def eye_vector(self) -> complex:
        """The right-to-left-eye vector. Its length is the eye distance, and its angle the roll."""
        return self.left - self.right

    @property
    def midpoint(self) -> complex:
        return (self.right + self.left) / 2

    def get_point_at(self, offset: complex) -> complex:
        """Return the image point at `offset` from the midpoint.

        `offset` is in eye distances on the roll-aligned face: +x is toward the left eye, and +y is
        toward the mouth.
        """
        right, left = self
        return (right + left) / 2 + offset * (left - right)

    def get_eye(self, side: Side) -> complex:
        return self.right if side is Side.RIGHT else self.left

    def with_eye_distance(self, eye_distance: float) -> EyePair:
        """Return a pair with the same midpoint and roll, whose eyes are `eye_distance` apart."""
        right, left = self
        outward_shift = (left - right) * (eye_distance / abs(left - right) - 1) / 2
        return EyePair(right - outward_shift, left + outward_shift)

    def with_eye(self, side: Side, point: complex) -> EyePair:
        """Return a copy in which the eye on `side` is at `point`."""
        return EyePair(point, self.left) if side is Side.RIGHT else EyePair(self.right, point)


class SimilarityTransform(NamedTuple):
    """A rotation, uniform scaling and translation of points within one coordinate frame."""

    multiplier: complex
    """The multiplier whose magnitude is the scale factor and whose angle is the rotation."""
    translation: complex
    """The vector that is added after the rotation and scaling."""

    @classmethod
    def from_eye_pairs(cls, source: EyePair, target: EyePair) -> Self:
        """Return the transform that maps the eyes of `source` onto the eyes of `target`."""
        multiplier = target.eye_vector / source.eye_vector
        return cls(multiplier, target.right - source.right * multiplier)

    def transform_point(self, point: complex) -> complex:
        return point * self.multiplier + self.translation


class PatchSpec(NamedTuple):
    """The size and scale of the roll-aligned patches that a model takes as input."""

    width: int
    height: int
    eye_distance: float
    """The distance between the eyes of a face in the patch, in patch pixels."""

    @property
    def center(self) -> complex:
        """The center of the patch, in patch coordinates."""
        return complex(self.width, self.height) / 2

    def build_transform(
        self, eyes: EyePair, offset: complex, *, mirrored: bool = False
    ) -> AffineTransform:
        """Return the transform of the patch that is centered on `eyes.get_point_at(offset)`."""
        return self.build_transform_at(
            eyes.get_point_at(offset), eyes.eye_vector, mirrored=mirrored
        )

    def build_transform_at(
        self, image_center: complex, eye_vector: complex, *, mirrored: bool = False
    ) -> AffineTransform:
        """Return the transform of the patch that is centered on the image point `image_center`.

        `eye_vector` sets the rotation and the scale. `mirrored` flips the patch horizontally, so
        that a model of right eyes also serves left eyes.
        """
        width, height, eye_distance = self
        pixel_vector = eye_vector / eye_distance
        x_basis = -pixel_vector if mirrored else pixel_vector
        y_basis = pixel_vector * 1j
        return AffineTransform(
            image_center - (width * x_basis + height * y_basis) / 2, x_basis, y_basis
        )
