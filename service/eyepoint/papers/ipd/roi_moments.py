"""Sums the moments of all blocks in an ROI, without extracting the blocks.

An entry of the sum of outer products adds up the products of two pixels, over all faces and all
block positions. Overlapping blocks repeat the same products. So they are summed over the faces
once, in the Gram matrix of the pixels, and then over the positions with an integral image.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from eyepoint.papers.filters import compute_gram_matrix
from eyepoint.papers.ipd import steps
from eyepoint.papers.ipd.steps import BLOCK_SIZE, Moments


def sum_training_moments(
    faces: Tensor, folds: list[Tensor], rois: Tensor
) -> Iterator[list[Moments]]:
    """For each fold, yield the moments of each of its ROIs, summed over the faces of other folds.

    `faces` is (n, 1, height, width), and each fold is a tensor of face indices. `rois` is
    (fold_count, roi_count, height - 26, width - 26): convex masks of the blocks' top-left pixels.
    """
    faces, rois = crop_to_rois(faces, rois)
    # `_sum_outer_products` reads the column to the left of an ROI.
    faces, rois = torch.nn.functional.pad(faces, (1, 0)), torch.nn.functional.pad(rois, (1, 0))
    height, width = faces.shape[2:]
    all_gram = compute_gram_matrix(faces.flatten(1))
    training_gram = torch.empty_like(all_gram)  # About 250 MB, so it is allocated once.
    for fold, fold_rois in zip(folds, rois, strict=True):
        test_pixels = faces[fold].flatten(1)
        torch.addmm(all_gram, test_pixels.T, test_pixels, alpha=-1, out=training_gram)
        integral = _accumulate_along_rows(training_gram.view(height, width, height, width))
        face_sum = faces.sum(0, keepdim=True) - faces[fold].sum(0, keepdim=True)
        yield [
            Moments(
                count=(len(faces) - len(fold)) * int(roi.sum()),
                block_sum=_sum_blocks(face_sum, roi),
                outer_product_sum=_sum_outer_products(integral, roi),
            )
            for roi in fold_rois
        ]


def crop_to_rois(faces: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    """Crop (..., rows, columns) masks to their bounding box, and `faces` to its blocks."""
    positions = rois.nonzero()[:, -2:]
    (top, left), (bottom, right) = (corner.tolist() for corner in positions.aminmax(dim=0))
    return (
        faces[..., top : bottom + BLOCK_SIZE, left : right + BLOCK_SIZE],
        rois[..., top : bottom + 1, left : right + 1],
    )


def _accumulate_along_rows(gram: Tensor) -> Tensor:
    """Accumulate a (height, width, height, width) Gram matrix as both pixels move to the right."""
    for column in range(1, gram.shape[1]):
        gram[:, column, :, 1:] += gram[:, column - 1, :, :-1]
    return gram


def _sum_blocks(face: Tensor, roi: Tensor) -> Tensor:
    """Return the (729,) sum of the blocks of a (1, 1, height, width) face in `roi`."""
    rows, columns = roi.nonzero().unbind(1)
    return steps.extract_blocks(face, torch.zeros_like(rows), rows, columns).double().sum(0)


def _sum_outer_products(integral: Tensor, roi: Tensor) -> Tensor:
    """Return the (729, 729) sum over `roi`. Each of its rows is one run, read from its two ends."""

    def get_running_sum(row: int, column: int) -> Tensor:
        rows, columns = slice(row, row + BLOCK_SIZE), slice(column, column + BLOCK_SIZE)
        return integral[rows, columns, rows, columns]

    total = torch.zeros((BLOCK_SIZE,) * 4, dtype=torch.float64)
    for row, row_mask in enumerate(roi):
        if columns := row_mask.nonzero()[:, 0].tolist():
            total += get_running_sum(row, columns[-1]) - get_running_sum(row, columns[0] - 1)
    return total.view(BLOCK_SIZE**2, BLOCK_SIZE**2)
