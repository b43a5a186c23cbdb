"""The steps of eye localization with zero-crossing based encoded image projections (ZEP).

Section and equation numbers refer to the ZEP paper. Lengths are in pixels of its 300x300 face.
Its last step, the center of the largest region, is in `eyepoint.localization.zep`.
"""

import torch
from torch import Tensor, nn

# Section 4.
FACE_SIDE = 300
WINDOW_SIZE = 71
SEARCH_ROWS = (100, 125)
SEARCH_COLUMNS = (75, 225)
MAX_POSITIVE_OFFSET_PIXELS = 18
SCORE_THRESHOLD = 0.5
ORDER_COUNT = 2
"""The number of moments that are projected: the paper uses the mean and the variance."""
_EPOCH_COUNT = 5
_HIDDEN_UNIT_COUNT = 30

_FEATURES_PER_ORDER = 2 * _EPOCH_COUNT * 3  # Two directions, and three parameters for each epoch.
_MID_GRAY = 128
_VARIANCE_EPSILON = 1e-4
_RANGE_EPSILON = 1e-6


def compute_running_means(values: Tensor, stride: int, window_size: int) -> Tensor:
    """Equations 6 and 7: average runs of `window_size` rows with an oriented integral image.

    `values` is (..., height, width), and a run starts at every `stride`th row. The result is
    (..., run_count, width).
    """
    if values.shape[-2] == window_size:  # A single run needs no integral image.
        return values.mean(-2, keepdim=True)
    integral_image = nn.functional.pad(values, (0, 0, 1, 0)).cumsum(-2)
    run_ends = integral_image[..., window_size::stride, :]
    run_starts = integral_image[..., :-window_size:stride, :]
    return (run_ends - run_starts) / window_size


def compute_generalized_projections(raw_moments: list[Tensor]) -> list[Tensor]:
    """Section 2.1: convert the means of the first 2 to 4 powers to as many projection functions.

    These are the integral (IPF), variance (VPF), skewness (SPF) and kurtosis (KPF) projections.
    All tensors have the same shape.
    """
    mean, mean_square = raw_moments[:2]
    variance = mean_square - mean * mean
    projections = [mean, variance]
    safe_variance = variance.clamp(min=0) + _VARIANCE_EPSILON
    if len(raw_moments) > 2:
        third_moment = raw_moments[2] - 3 * mean * mean_square + 2 * mean**3
        projections.append(third_moment / safe_variance**1.5)
    if len(raw_moments) > 3:
        fourth_moment = (
            raw_moments[3] - 4 * mean * raw_moments[2] + 6 * mean**2 * mean_square - 3 * mean**4
        )
        projections.append(fourth_moment / safe_variance**2)
    return projections


def compute_projections(images: Tensor, stride: int, orders: int, window_size: int) -> Tensor:
    """Section 2: compute the projection functions of every `stride`th window.

    `images` is (n, height, width), from 0 to 255, and `orders` is from 2 to 4. The result is
    (window_size, n, rows, columns, 2 * orders), where rows and columns index the windows. The last
    axis is in the order of section 3.1: the horizontal and vertical IPF, then the same of the VPF.
    """
    powers = [images / _MID_GRAY - 1]
    for _ in range(orders - 1):
        powers.append(powers[-1] * powers[0])
    stacked_powers = torch.stack(powers)
    horizontal = _project_on_last_axis(stacked_powers, stride, window_size)
    vertical = _project_on_last_axis(stacked_powers.transpose(2, 3), stride, window_size)
    return torch.stack((horizontal.permute(0, 2, 3, 1, 4), vertical.transpose(1, 2)), 5).flatten(4)


def _project_on_last_axis(powers: Tensor, stride: int, window_size: int) -> Tensor:
    """Map (orders, n, height, width) powers to (window_size, columns, n, rows, orders) signals."""
    raw_moments = list(compute_running_means(powers, stride, window_size))
    projections = torch.stack(compute_generalized_projections(raw_moments))
    window_starts = torch.arange(0, powers.shape[3] - window_size + 1, stride)
    sample_indices = torch.arange(window_size)[:, None] + window_starts
    # The sample axis comes first, so that later steps are vectorized across contiguous signals.
    samples = projections.permute(3, 1, 2, 0).index_select(0, sample_indices.flatten())
    signals: Tensor = samples.unflatten(0, (window_size, len(window_starts)))
    return signals


def normalize_projections(signals: Tensor) -> Tensor:
    """Section 3.1, step 1: rescale each of the (sample_count, m) signals to span [-1, 1]."""
    minimum = -_compute_sample_max(-signals[None])
    maximum = _compute_sample_max(signals[None])
    return (signals - (minimum + maximum) / 2) * (2 / (maximum - minimum + _RANGE_EPSILON))


def encode_tespar(signals: Tensor) -> Tensor:
    """Section 3: encode (sample_count, m) signals as (5 epochs, 3 parameters, m).

    An epoch is the run of samples between two zero crossings. Its parameters are the duration in
    samples, the signed amplitude, and the shape, which is the number of local maxima of the
    magnitude. Later epochs are dropped, and missing ones are filled with zeros.
    """
    is_positive = signals >= 0
    magnitudes = signals.abs()
    is_crossing = is_positive[1:] ^ is_positive[:-1]
    epoch_indices = nn.functional.pad(is_crossing.float(), (0, 0, 1, 0)).cumsum(0)
    epoch_masks = _build_epoch_masks(epoch_indices)
    durations = (torch.ones(1, signals.shape[0]) @ epoch_masks)[:, 0]
    # The sign of the first sample is that of the first epoch, and it alternates from there.
    first_signs = is_positive[:1].float() * 2 - 1
    signs = first_signs * torch.tensor([[(-1.0) ** index] for index in range(_EPOCH_COUNT)])
    amplitudes = _compute_sample_max(epoch_masks.mul_(magnitudes)) * signs
    shapes = _count_epoch_peaks(magnitudes, is_crossing, durations)
    return torch.stack((durations, amplitudes, shapes), 1)


def _build_epoch_masks(epoch_indices: Tensor) -> Tensor:
    """One-hot encode (sample_count, m) epoch indices as (5, sample_count, m) floats."""
    epochs = torch.arange(float(_EPOCH_COUNT))[:, None, None]
    if torch.compiler.is_exporting():
        return (epoch_indices == epochs).float()
    # PyTorch vectorizes a comparison only if its output has the dtype of its inputs.
    masks = epoch_indices.new_empty(_EPOCH_COUNT, *epoch_indices.shape)
    return torch.eq(epoch_indices, epochs, out=masks)


def _count_epoch_peaks(magnitudes: Tensor, is_crossing: Tensor, durations: Tensor) -> Tensor:
    """Count the local maxima of (sample_count, m) magnitudes in each epoch, as (5, m).

    `is_crossing` is (sample_count - 1, m), and `durations` is (5, m).
    """
    is_rising = magnitudes[1:] > magnitudes[:-1]
    border = torch.ones_like(is_crossing[:1])
    exceeds_previous = torch.cat((border, is_rising | is_crossing))
    is_not_below_next = torch.cat((~is_rising | is_crossing, border))
    cumulative_peaks = (exceeds_previous & is_not_below_next).float().cumsum(0)
    peaks_at_epoch_ends = cumulative_peaks.gather(0, durations.cumsum(0).long() - 1)
    return peaks_at_epoch_ends - nn.functional.pad(peaks_at_epoch_ends[:-1], (0, 0, 1, 0))


def _compute_sample_max(values: Tensor) -> Tensor:
    """Reduce (k, sample_count, m) values to their (k, m) maxima."""
    if not torch.compiler.is_exporting():
        return values.amax(1)
    # In ONNX Runtime, MaxPool is faster than ReduceMax.
    return nn.functional.max_pool2d(values[None], (values.shape[1], 1))[0, :, 0]


def compute_zep_features(
    images: Tensor, stride: int = 1, orders: int = ORDER_COUNT, window_size: int = WINDOW_SIZE
) -> Tensor:
    """Section 3.1: compute the ZEP feature of every `stride`th window.

    `images` is (n, height, width), from 0 to 255. The result is (n, rows, columns, 30 * orders),
    which is 60 values for each window in the paper. Durations are fractions of `window_size`.
    """
    signals = compute_projections(images, stride, orders, window_size)
    epochs = encode_tespar(normalize_projections(signals.flatten(1)))
    epochs = epochs / torch.tensor((window_size, 1.0, 1.0))[:, None]
    return epochs.flatten(0, 1).T.reshape(*signals.shape[1:4], orders * _FEATURES_PER_ORDER)


def build_perceptron(orders: int = ORDER_COUNT) -> nn.Sequential:
    """Section 4: build the multilayer perceptron, from (..., 30 * orders) features to (..., 1).

    The output is a logit: the caller applies the paper's final sigmoid.
    """
    return nn.Sequential(
        nn.Linear(orders * _FEATURES_PER_ORDER, _HIDDEN_UNIT_COUNT),
        nn.Sigmoid(),
        nn.Linear(_HIDDEN_UNIT_COUNT, 1),
    )
