"""Pupil centers from an image: `Locator` in process, or `eyepoint.client` over HTTP."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from eyepoint.errors import EyepointError
from eyepoint.results import (
    BatchEntry,
    Blink,
    Box,
    Eye,
    Face,
    FrameResult,
    Gaze,
    Landmark,
    Point,
    Problem,
    Result,
    Timing,
)

if TYPE_CHECKING:
    from eyepoint.aligning import align
    from eyepoint.locator import Locator
    from eyepoint.tracker import Tracker

# ONNX Runtime sends telemetry unless this is set before it is imported. It is the only
# setting of the host program that eyepoint changes.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.2.0"
__all__ = [
    "BatchEntry",
    "Blink",
    "Box",
    "Eye",
    "EyepointError",
    "Face",
    "FrameResult",
    "Gaze",
    "Landmark",
    "Locator",
    "Point",
    "Problem",
    "Result",
    "Timing",
    "Tracker",
    "align",
]
_MODULES_BY_LAZY_NAME = {"Locator": "locator", "Tracker": "tracker", "align": "aligning"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the client loads neither OpenCV nor ONNX Runtime.
    if name in _MODULES_BY_LAZY_NAME:
        return getattr(importlib.import_module(f"eyepoint.{_MODULES_BY_LAZY_NAME[name]}"), name)
    raise AttributeError(f"module 'eyepoint' has no attribute {name!r}")
