import numpy as np
import pytest

from tests.support import open_test_image

GRAY = np.asarray(open_test_image().convert("L"))


@pytest.mark.parametrize("method", ["net", "ipd", "zep"])
def test_model_output_does_not_depend_on_batch_size(pipeline, method):
    """The load on the thread pool decides whether two eyes share a batch."""
    localizer = pipeline.localizers[method]
    model = localizer._model  # noqa: SLF001
    patch_shape = localizer.patch_spec.height, localizer.patch_spec.width
    all_patches = np.lib.stride_tricks.sliding_window_view(GRAY, patch_shape)
    for rows, columns in np.random.default_rng(0).integers(0, 400, (1000, 2, 2)):
        batch = all_patches[rows, columns][:, None]  # The shape is (2, 1, height, width).
        unbatched_outputs = np.concatenate([model.run_packed(patch[None]) for patch in batch])
        assert abs(model.run_packed(batch) - unbatched_outputs).max() < 1e-3
