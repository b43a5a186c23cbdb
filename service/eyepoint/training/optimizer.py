"""The optimizer: Muon for selected convolution weights, and AdamW for all other parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_ADAMW_BETAS = (0.9, 0.98)

type OptimizerState = list[dict[str, Any]]


class MuonAdamW:
    """Muon (Jordan et al., 2024) orthogonalizes updates, so rare directions are learned as fast.

    `torch.optim.Muon` orthogonalizes in bfloat16, which is slow on a CPU without native support.
    """

    def __init__(
        self, model: nn.Module, muon_weights: Sequence[Tensor], weight_decay: float
    ) -> None:
        """`muon_weights` are the convolution weights that Muon updates, in channels-last format."""
        self._model = model
        adamw_parameters = [
            parameter
            for parameter in model.parameters()
            if not any(parameter is weight for weight in muon_weights)
        ]
        weights = [parameter for parameter in adamw_parameters if parameter.ndim > 1]
        biases_and_gains = [parameter for parameter in adamw_parameters if parameter.ndim <= 1]
        groups = [
            {"params": weights, "weight_decay": weight_decay},
            {"params": biases_and_gains, "weight_decay": 0.0},
        ]
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=_ADAMW_BETAS, fused=True)
        ]
        # Muon accepts only matrices, so it updates 2-D views that share the weights' memory.
        self._muon_weights = muon_weights
        self._matrices = [_view_as_matrix(weight.detach()) for weight in muon_weights]
        if muon_weights:
            # Matching the RMS of AdamW's updates lets one learning rate serve both optimizers.
            muon = torch.optim.Muon(
                self._matrices, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw"
            )
            self._optimizers.append(muon)

    def update_parameters(self, loss: Tensor, learning_rate: float) -> None:
        """Backpropagate `loss` and take one step."""
        self._model.zero_grad()
        loss.backward()
        for weight, matrix in zip(self._muon_weights, self._matrices, strict=True):
            assert weight.grad is not None
            matrix.grad = _view_as_matrix(weight.grad)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()

    def get_state(self) -> OptimizerState:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def load_state(self, state: OptimizerState) -> None:
        for optimizer, state_dict in zip(self._optimizers, state, strict=True):
            optimizer.load_state_dict(state_dict)


def _view_as_matrix(weight: Tensor) -> Tensor:
    """View channels-last (out, in, h, w) as (out, h * w * in). Other layouts raise an error."""
    return weight.movedim(1, -1).view(len(weight), -1)
