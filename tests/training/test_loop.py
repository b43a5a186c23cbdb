# ruff: noqa: SLF001
"""The training loop, its optimizer, and the proposal network's targets."""

import numpy as np
import pytest

from eyepoint.datasets.dataset import Dataset
from eyepoint.datasets.discovery import read_dataset
from eyepoint.detection.proposal_network import ProposalNetwork
from eyepoint.models.onnx_model import OnnxModel
from eyepoint.models.store import ModelStore, get_bundled_store_path
from tests.support import require_dataset

pytestmark = pytest.mark.slow
BUNDLED_STORE = ModelStore.read(get_bundled_store_path())
STEP_COUNT = 30
INTERRUPTED_STEP = 25


@pytest.fixture(scope="module")
def dataset():
    return Dataset(read_dataset(require_dataset("everyday"))[::40])


@pytest.mark.usefixtures("small_int8_calibration")
@pytest.mark.parametrize("model_name", ["proposals", "verifier", "net"])
def test_resumed_run_equals_uninterrupted_run(torch, monkeypatch, tmp_path, dataset, model_name):
    from eyepoint.training.augmentation.sampler import DeviceDataset
    from eyepoint.training.hard_negative_mining import mine_hard_negatives
    from eyepoint.training.loop import RunConfig
    from eyepoint.training.networks import cnn, proposal_network, refinement_network

    device_dataset = DeviceDataset(dataset, torch.device("cpu"))

    def train_to_onnx(checkpoint_path):
        run = RunConfig(
            STEP_COUNT,
            seed=3,
            checkpoint_path=checkpoint_path,
            checkpoint_interval_steps=10,
            batch_size=32,
        )
        if model_name == "verifier":
            negatives = mine_hard_negatives(dataset, ProposalNetwork(BUNDLED_STORE), run.python_rng)
            return refinement_network.train(device_dataset, run, negatives, bundled_onnx=None).onnx
        if model_name == "net":
            return cnn.train(device_dataset, run, bundled_onnx=None).onnx
        config = proposal_network.NETWORK_CONFIGS[model_name]
        return proposal_network.train(config, device_dataset, run, bundled_onnx=None).onnx

    executed_step_count = 0
    original_step = torch.optim.AdamW.step

    def count_or_interrupt_step(optimizer):
        nonlocal executed_step_count
        executed_step_count += 1
        if executed_step_count == INTERRUPTED_STEP:
            raise KeyboardInterrupt
        original_step(optimizer)

    torch.set_num_threads(1)
    expected_onnx = train_to_onnx(checkpoint_path=None)
    monkeypatch.setattr(torch.optim.AdamW, "step", count_or_interrupt_step)
    with pytest.raises(KeyboardInterrupt):
        train_to_onnx(tmp_path / "run.pt")
    assert train_to_onnx(tmp_path / "run.pt") == expected_onnx
    assert executed_step_count < INTERRUPTED_STEP + STEP_COUNT  # It did not restart from step 0.


@pytest.mark.parametrize("shape", [(64, 16, 2, 2), (16, 64, 1, 1), (32, 1, 5, 5)])
def test_conv_weight_updates_match_pytorch_muon(torch, shape):
    from eyepoint.training.optimizer import MuonAdamW

    torch.manual_seed(0)
    out_channels, in_channels, kernel_size, _ = shape
    layer = torch.nn.Conv2d(in_channels, out_channels, kernel_size)
    layer.to(memory_format=torch.channels_last)
    initial = layer.weight.detach().flatten(1).clone()
    expected = initial.clone()
    optimizer = MuonAdamW(layer, [layer.weight], weight_decay=2)
    reference = torch.optim.Muon([expected], 0.01, weight_decay=2, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(5, *shape):
        loss = (layer.weight * gradient).sum() + layer.bias.sum()
        optimizer.update_parameters(loss, learning_rate=0.01)
        expected.grad = gradient.flatten(1)
        reference.step()
    assert (layer.weight.flatten(1) - expected).norm() < 0.03 * (expected - initial).norm()


def test_rotation_targets_agree_with_bundled_network(torch, dataset):
    from eyepoint.training.augmentation.sampler import DeviceDataset
    from eyepoint.training.networks import proposal_network

    torch.manual_seed(0)
    device_dataset = DeviceDataset(dataset, torch.device("cpu"))
    crops = proposal_network._generate_crops(
        device_dataset,
        device_dataset.compute_sampling_weights(proposal_network._compute_sampling_weight),
        rotation_count=4,
        spec=proposal_network._LATE_CROP_SPECS[1],
        batch_size=4000,
    )
    bundled_model = OnnxModel.load(BUNDLED_STORE, "turned")
    predictions = [bundled_model(image[None].numpy()) for image in crops["image"]]
    logits = np.concatenate([prediction["face"] for prediction in predictions])
    rolls = np.concatenate([prediction["roll"] for prediction in predictions])
    is_positive = crops["face"].numpy() == 1
    positives_per_rotation = is_positive.sum((0, 2, 3))
    assert min(positives_per_rotation) > is_positive.sum() / 6
    is_best_rotation = logits == logits.max(1, keepdims=True)
    assert is_best_rotation[is_positive].mean() > 0.6  # Chance level is 0.25.
    assert np.corrcoef(rolls[is_positive], crops["roll"].numpy()[is_positive])[0, 1] > 0.7
