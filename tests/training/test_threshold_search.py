"""The search for the face detector's thresholds."""

import pytest

from eyepoint.datasets.dataset import Dataset
from eyepoint.datasets.discovery import read_dataset
from eyepoint.detection.detector import FaceDetector
from eyepoint.detection.refinement_network import RefinementNetwork
from eyepoint.models.store import ModelStore, get_bundled_store_path
from tests.support import require_dataset

pytestmark = pytest.mark.slow


def test_search_grid_covers_every_threshold():
    from eyepoint.training.threshold_search import SEARCH_GRID

    thresholds = FaceDetector.load(ModelStore.read(get_bundled_store_path())).thresholds
    assert set(SEARCH_GRID) == set(thresholds.to_manifest())


def test_higher_face_logits_raise_acceptance_thresholds(monkeypatch):
    from eyepoint.training.threshold_search import search_thresholds

    records = [
        record
        for record in read_dataset(require_dataset("everyday"))
        if record.split == "calibration"
    ]
    dataset = Dataset(records[::2])
    original_method = RefinementNetwork.predict_faces

    def search_with_logit_offset(offset):
        def predict_with_offset(*args, **kwargs):
            detections = original_method(*args, **kwargs)
            return [detection.with_logit(detection.logit + offset) for detection in detections]

        monkeypatch.setattr(RefinementNetwork, original_method.__name__, predict_with_offset)
        return search_thresholds(ModelStore.read(get_bundled_store_path()), dataset, seed=0)

    for_low_logits = search_with_logit_offset(-6)
    for_high_logits = search_with_logit_offset(6)
    for key in ("accepted", "accepted_in_harder_pass"):
        assert for_low_logits[key] < for_high_logits[key]
