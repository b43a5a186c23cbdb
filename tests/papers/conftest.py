from tests.training.conftest import _require_training_extra, torch  # noqa: F401
