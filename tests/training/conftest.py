import pytest

from tests.support import require_training_extra


@pytest.fixture(autouse=True)
def _require_training_extra():
    require_training_extra()


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def small_int8_calibration(monkeypatch):
    """Estimate activation ranges from few samples, for tests that do not measure accuracy."""
    monkeypatch.setattr("eyepoint.training.export.quantization.CALIBRATION_SAMPLE_COUNT", 128)
