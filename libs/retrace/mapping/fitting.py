"""The one training loop of this package. Each iteration has its own seed, so it resumes exactly."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from retrace.arrays import save_arrays
from retrace.errors import RetraceError, describe
from retrace.mapping.progress import Progress, Report, Trace
from retrace.mapping.weights import Weights, load_weights, under, within

SAVE_S = 30.0
Model = TypeVar("Model", bound=nn.Module)
Loss = Callable[[np.random.Generator, float], Tensor]  # Given the share of iterations done.


@dataclass(frozen=True)
class Session:
    """What a piece of training is called, where it may keep a checkpoint, and whom it tells."""

    name: str
    seed: int
    checkpoint: Path
    report: Report

    def fit(
        self, model: nn.Module, loss: Loss, iterations: int, learning_rate: float, clip: float = 1.0
    ) -> Trace:
        """Adam, falling to zero along a cosine. The last weights are kept, and none are chosen."""
        parameters = [each for each in model.parameters() if each.requires_grad]
        optimiser = torch.optim.Adam(parameters, fused=True)
        trace = self._resume(model, optimiser)
        losses, gradients, saved_s = list(trace.losses), list(trace.gradients), time.monotonic()
        for iteration in range(len(losses), iterations):
            rng, progress = np.random.default_rng([self.seed, iteration]), iteration / iterations
            torch.manual_seed(int(rng.integers(2**31)))
            optimiser.param_groups[0]["lr"] = learning_rate * (1 + math.cos(math.pi * progress)) / 2
            optimiser.zero_grad()
            value = loss(rng, progress)
            torch.autograd.backward(value)
            sizes = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]).abs()
            gradients.append(
                (float(sizes.mean()), float(sizes.square().mean()), float(sizes.max()))
            )
            if clip:
                nn.utils.clip_grad_norm_(parameters, clip)
            optimiser.step()
            losses.append(value.item())
            recent = float(np.mean(losses[-20:]))
            self.report(Progress(stage=self.name, done=len(losses), total=iterations, loss=recent))
            if time.monotonic() - saved_s > SAVE_S:
                self._save(
                    model, optimiser, Trace(losses=tuple(losses), gradients=tuple(gradients))
                )
                saved_s = time.monotonic()
        self.checkpoint.unlink(missing_ok=True)
        return Trace(losses=tuple(losses), gradients=tuple(gradients))

    def _save(self, model: nn.Module, optimiser: torch.optim.Adam, trace: Trace) -> None:
        weights = within("model", arrays_of(model))
        for index, state in optimiser.state_dict()["state"].items():
            weights |= within(f"adam.{index}", _arrays(state))
        save_arrays(self.checkpoint, trace, weights)

    def _resume(self, model: nn.Module, optimiser: torch.optim.Adam) -> Trace:
        if not self.checkpoint.exists():
            return Trace()
        trace, weights = load_weights(self.checkpoint, Trace)
        _load(model, under("model", weights))
        state = optimiser.state_dict()
        for index in state["param_groups"][0]["params"]:
            state["state"][index] = _tensors(under(f"adam.{index}", weights))
        optimiser.load_state_dict(state)
        return trace


def arrays_of(model: nn.Module) -> Weights:
    return _arrays(model.state_dict())


def restored(model: Model, weights: Weights) -> Model:
    """The model with these weights, ready to run."""
    _load(model, weights)
    return model.eval().requires_grad_(False)


def _load(model: nn.Module, weights: Weights) -> None:
    try:
        model.load_state_dict(_tensors(weights))
    except RuntimeError as error:
        raise RetraceError(
            f"the weights do not fit ({describe(error)}); run `retrace adapt` in a new folder"
        ) from None


def _arrays(tensors: dict[str, Tensor]) -> Weights:
    return {name: value.contiguous().numpy() for name, value in tensors.items()}


def _tensors(weights: Weights) -> dict[str, Tensor]:
    return {name: torch.tensor(value) for name, value in weights.items()}
