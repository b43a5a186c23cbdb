"""Loads and warms up the models of a store."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from eyepoint.detection.detector import FaceDetector
from eyepoint.errors import ModelStoreError
from eyepoint.imaging.geometry import EyePair
from eyepoint.imaging.pyramid import Pyramid
from eyepoint.localization.analyzer import FaceAnalyzer
from eyepoint.models.store import ModelStore
from eyepoint.runtime.fork_guard import FORK_GUARD
from eyepoint.runtime.thread_pool import SearchPool

_WARMUP_SHAPE = (64, 64)
_WARMUP_EYES = EyePair(20 + 30j, 44 + 30j)
_WARMUP_MIN_EYE_DISTANCE_PIXELS = 20


class Models(NamedTuple):
    detector: FaceDetector
    analyzer: FaceAnalyzer


_models_by_version: dict[str, Models] = {}


def load_models(store: ModelStore) -> Models:
    """Load every model and run it once, so that a broken one fails now and no request is slow."""
    blank = Pyramid(np.zeros(_WARMUP_SHAPE, np.uint8))
    try:
        with FORK_GUARD, closing(SearchPool(1)) as pool:
            detector, analyzer = FaceDetector.load(store), FaceAnalyzer(store)
            detector.detect_faces(blank, _WARMUP_MIN_EYE_DISTANCE_PIXELS)
            detections = detector.refinement_network.predict_faces(blank, [_WARMUP_EYES])
            for method in analyzer.localizers:
                analyzer.analyze_faces(blank, detections, method, pool)
    except ModelStoreError:
        raise
    except Exception as error:
        raise ModelStoreError(f"The models in {store.directory} do not run: {error!r}") from error
    return Models(detector, analyzer)


def load_cached_models(store: ModelStore) -> Models:
    """Like `load_models`, but reuse the previous call's models if the version is the same."""
    version = store.manifest.version
    models = _models_by_version.get(version) or load_models(store)
    _models_by_version.clear()
    _models_by_version[version] = models
    return models
