"""The face detector's first stage: a fully convolutional network that proposes faces."""

import cmath
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from eyepoint.detection.nms import apply_nms, get_logit
from eyepoint.detection.scales import QUARTER_ROTATIONS, ScalePyramidConfig, Tile
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.models.onnx_model import OnnxModel
from eyepoint.models.output_layout import OutputLayout, OutputRow
from eyepoint.models.store import ModelStore

_REFERENCE_GRAY_LEVEL = 96
_BLACK_INTENSITY = 0.1  # Relative to the reference. It keeps the log of black finite.
LOG_INTENSITY_LUT = np.log(
    np.arange(256, dtype=np.float32) / _REFERENCE_GRAY_LEVEL + _BLACK_INTENSITY
)
"""The network's input for each gray level. The log turns a change of exposure into an offset,
which the convolutions can cancel."""

# A diagonal neighbor is far enough away to hold another small face, so it suppresses no peak.
_PEAK_NEIGHBORHOOD = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


@dataclass(slots=True)
class Proposal:
    """A candidate face, in image pixels, with its eyes at the frontal eye distance."""

    logit: float
    midpoint: complex
    eye_vector: complex
    rotation: complex = 1
    """The element of `QUARTER_ROTATIONS` for which the face was proposed."""

    @property
    def roi(self) -> EyePair:
        return EyePair.from_midpoint(self.midpoint, self.eye_vector)


class _RotationChannels(NamedTuple):
    """The network's output channels for faces of one rotation."""

    rotation: complex
    logit_channel: int
    read_cell: Callable[[OutputRow], tuple[float, ...]]
    """Selects (logit, x offset, y offset, log size, roll) from all the channels of a cell."""


class ProposalNetwork:
    """Predicts a face logit, midpoint, size and roll for each cell of a tile.

    The model `proposals` predicts upright faces. The model `turned` predicts a face for each of
    `QUARTER_ROTATIONS`.
    """

    def __init__(self, store: ModelStore, name: str = "proposals") -> None:
        self._model = OnnxModel.load(store, name)
        self.scale_config = ScalePyramidConfig.from_entry(store.get_entry(name))
        self._channels_by_rotation = _map_channels(self._model.output_layout)
        self.rotations = tuple(channels.rotation for channels in self._channels_by_rotation)

    def propose_faces(
        self, pyramid: Pyramid, tiles: Iterable[Tile], min_logit: float
    ) -> Iterator[Proposal]:
        """Return the proposals in `tiles` after NMS, in descending order of logit."""
        return iter(apply_nms(self._scan_tiles(pyramid, tiles, min_logit)))

    def propose_per_rotation(
        self,
        pyramid: Pyramid,
        tiles: Iterable[Tile],
        min_logit: float,
        rotations: Sequence[complex],
    ) -> Iterator[Proposal]:
        """Like `propose_faces`, but only for `rotations`, and with a separate NMS for each.

        The best proposal for a face may have the wrong rotation, and must not suppress the rest.
        """
        proposals = self._scan_tiles(pyramid, tiles, min_logit)
        proposals_by_rotation = [
            apply_nms([proposal for proposal in proposals if proposal.rotation == rotation])
            for rotation in rotations
        ]
        return heapq.merge(*proposals_by_rotation, key=get_logit, reverse=True)

    def scan_tile(self, pyramid: Pyramid, tile: Tile, min_logit: float) -> list[Proposal]:
        """Return a proposal for each local maximum of the face logit that reaches `min_logit`."""
        transform, width, height = tile
        log_intensities = cv2.LUT(pyramid.warp_patch(transform, width, height), LOG_INTENSITY_LUT)
        # The shape is (channels, rows, columns).
        output_maps = self._model.run_packed(log_intensities[None, None])[0]
        stride = self.scale_config.stride
        proposals = []
        for rotation, logit_channel, read_cell in self._channels_by_rotation:
            for row, column in _find_peaks(output_maps[logit_channel], min_logit):
                cell_outputs = output_maps[:, row, column].tolist()
                # The offsets are from the cell's center. They and the size are in tile pixels.
                logit, x_offset, y_offset, log_size, roll = read_cell(cell_outputs)
                x = (column + 0.5) * stride + x_offset
                y = (row + 0.5) * stride + y_offset
                midpoint = transform.to_image(complex(x, y))
                eye_vector = cmath.exp(complex(log_size, roll)) * transform.x_basis * rotation
                proposals.append(Proposal(logit, midpoint, eye_vector, tile.rotation * rotation))
        return proposals

    def _scan_tiles(
        self, pyramid: Pyramid, tiles: Iterable[Tile], min_logit: float
    ) -> list[Proposal]:
        return [proposal for tile in tiles for proposal in self.scan_tile(pyramid, tile, min_logit)]


def _map_channels(layout: OutputLayout) -> list[_RotationChannels]:
    """Locate each rotation's channels. Each value has one consecutive channel per rotation."""
    logit_start = layout.get_start("face")
    x_start = layout.get_start("middle")
    rotations = QUARTER_ROTATIONS[
        : x_start - logit_start
    ]  # The output `middle` directly follows `face`.
    y_start = x_start + len(rotations)
    starts = logit_start, x_start, y_start, layout.get_start("log_size"), layout.get_start("roll")
    return [
        _RotationChannels(
            rotation,
            logit_channel=logit_start + index,
            read_cell=itemgetter(*(start + index for start in starts)),
        )
        for index, rotation in enumerate(rotations)
    ]


def _find_peaks(logits: NDArray[np.float32], min_logit: float) -> list[tuple[int, int]]:
    """Return the (row, column) of each local maximum of `logits` that reaches `min_logit`."""
    is_peak = logits >= np.maximum(cv2.dilate(logits, _PEAK_NEIGHBORHOOD), min_logit)
    rows, columns = is_peak.nonzero()
    return list(zip(rows.tolist(), columns.tolist(), strict=True))
