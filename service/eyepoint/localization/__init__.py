"""Eye localization: the three implementations of `base.EyeLocalizer`, by method name."""

from eyepoint.localization.base import EyeLocalizer
from eyepoint.localization.cnn import CnnLocalizer
from eyepoint.localization.ipd import IpdLocalizer, LandmarkLocalizer
from eyepoint.localization.zep import ZepLocalizer
from eyepoint.models.onnx_model import OnnxModel
from eyepoint.models.store import ModelStore

LOCALIZERS_BY_METHOD: dict[str, type[EyeLocalizer]] = {
    "net": CnnLocalizer,
    "ipd": IpdLocalizer,
    "zep": ZepLocalizer,
}


def load_localizer(store: ModelStore, name: str) -> EyeLocalizer:
    """Load the model `name`, which is a method or else a custom landmark, `ipd-<landmark>`."""
    localizer_class = LOCALIZERS_BY_METHOD.get(name, LandmarkLocalizer)
    return localizer_class(OnnxModel.load(store, name), store.get_entry(name))
