"""The network with its optimisers: one step at a time, and all that a resumed run needs."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from retrace.errors import RetraceError
from retrace.files import PathLike
from retrace.geometry import Array
from retrace.models.design import Design
from retrace.models.export import load_network
from retrace.models.matcher import Network
from retrace.models.subgoal import SubgoalPolicy, build
from retrace.training.clips import LONGEST_RUN, RUNS, ClipBatch
from retrace.training.group import Group
from retrace.training.losses import losses, subgoal_losses
from retrace.training.muon import Muon
from retrace.training.pool import Batch
from retrace.training.recipes import Recipe
from retrace.workers import ahead, core_count

WEIGHT_DECAY = 0.1
CPU_PICTURES = 64
GPU_STEPS = 20  # Between readings of the loss, at each of which a GPU runs out of work.
GPU_LOADERS = 8  # Threads, at most. Decoding and jittering pictures is most of their work.
NOT_MATRICES = ("readout", "position_bias", "from_rays", "from_likeness", "output_projection")


class _Objective(nn.Module):
    """DDP wraps a module's forward pass, so the loss must be one."""

    def __init__(self, network: Network | SubgoalPolicy) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        if isinstance(self.network, Network):
            terms = losses(self.network, batch)
        else:
            terms = subgoal_losses(self.network, batch)
        return torch.stack(list(terms.values())).sum()


class Learner:
    def __init__(self, recipe: Recipe, init: PathLike | None = None) -> None:
        """`init` is a bundle to start from."""
        device = recipe.device
        if device == "cuda" and not torch.cuda.is_available():
            raise RetraceError(
                "torch finds no CUDA device; use --device cpu, or a CUDA build of torch"
            )
        self._device = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
        self._dtype = torch.bfloat16 if _has_fast_bfloat16(self._device) else torch.float32
        torch.manual_seed(recipe.seed)
        self.network = _network(recipe.design, init).train()
        self.is_matcher = isinstance(self.network, Network)
        self.group = Group(self._device)
        self._gpu = torch.cuda.current_device() if self._device == "cuda" else None
        self.network.to(self._device)
        self._objective = self.group.synchronised(_Objective(self.network))
        matrices: list[Tensor] = []
        others: list[Tensor] = []
        for name, weight in self.network.named_parameters():
            if weight.requires_grad:
                by_muon = recipe.optimiser == "muon" and _is_matrix(name, weight)
                (matrices if by_muon else others).append(weight)
        self._optimisers: list[torch.optim.Optimizer] = [
            *([Muon(matrices, WEIGHT_DECAY, self._dtype)] if matrices else []),
            torch.optim.AdamW(others, betas=(0.9, 0.99 if matrices else 0.999), fused=True),
        ]

    def steps(
        self, batches: Iterable[Batch | ClipBatch], learning_rates: Iterable[float]
    ) -> Iterator[float]:
        """Learn from each batch while the next are loaded, and yield each loss.

        Every process is given the same whole batches, and learns from its share of each.
        """
        threads, unread = 1, 1
        if self._gpu is not None:
            threads, unread = min(GPU_LOADERS, max(1, core_count() // self.group.size)), GPU_STEPS
        pending = map(self._step, ahead(self._load, batches, threads), learning_rates)
        while some := list(itertools.islice(pending, unread)):
            if not all(map(math.isfinite, read := self.group.means(some))):
                raise RetraceError("training diverged; start again with a lower --learning-rate")
            yield from read

    def _load(self, batch: Batch | ClipBatch) -> list[dict[str, Tensor]]:
        """This process's share, in the parts that it is taken in."""
        group, parts = self.group, self._parts(batch)
        shares = (batch.share(group.rank * parts + i, group.size * parts) for i in range(parts))
        return [{name: self._tensor(array) for name, array in each.items()} for each in shares]

    def _tensor(self, array: Array) -> Tensor:
        if self._gpu is None:
            return torch.from_numpy(array)
        with torch.cuda.device(self._gpu):  # A new thread would take the first GPU.
            return torch.from_numpy(array).contiguous().pin_memory()

    def _step(self, parts: list[dict[str, Tensor]], learning_rate: float) -> Tensor:
        """The loss, or NaN if the gradient is not finite. Nothing here waits for the device."""
        loss = torch.zeros((), device=self._device)
        self.network.zero_grad()
        for part in parts:
            tensors = {name: t.to(self._device, non_blocking=True) for name, t in part.items()}
            with torch.autocast(self._device, torch.bfloat16, self._dtype == torch.bfloat16):
                term = self._objective(tensors) / len(parts)
            term.backward()
            loss += term.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate
            optimiser.step()
        return loss.masked_fill(~norm.isfinite(), math.nan)

    def _parts(self, batch: Batch | ClipBatch) -> int:
        """A CPU takes a large batch in parts, as those stay in its cache. Each has equal weight."""
        if self._device != "cpu":
            return 1
        if isinstance(batch, Batch):
            return max(1, len(batch.tokens) // self.group.size // CPU_PICTURES)
        # Batch statistics would then be those of one drive.
        if any(isinstance(m, nn.BatchNorm2d) and m.training for m in self.network.modules()):
            return 1
        runs = len(batch.goals) // self.group.size // LONGEST_RUN
        return runs if runs >= RUNS // 2 else 1

    def state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "cpu_random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state() if self._device == "cuda" else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        for optimiser, saved in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved["state"]})
            _check_state(optimiser)
        torch.set_rng_state(state["cpu_random"])
        if self._device == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"])


def _network(design: Design, init: PathLike | None) -> Network | SubgoalPolicy:
    if init is None:
        return Network() if design.architecture == "matcher" else build(design)
    network = load_network(init)
    if design not in (Design(), getattr(network, "design", None)):
        raise RetraceError(
            f"a run that starts from {init} keeps that model's design; drop the settings that "
            "change it, or start afresh with --init ''"
        )
    return network


def _check_state(optimiser: torch.optim.Optimizer) -> None:
    """A fused step does not look, and would write past the end of a short tensor."""
    names = {name for kept in optimiser.state.values() for name in kept}
    for weight, kept in optimiser.state.items():
        if any(kept[name].shape != (() if name == "step" else weight.shape) for name in names):
            raise ValueError("the optimiser's state is of another network")


def _is_matrix(name: str, weight: Tensor) -> bool:
    """Not a bias, a table of positions, a depthwise filter or a last layer."""
    return (
        weight.ndim > 1 and min(weight.shape[:2]) > 1 and not any(p in name for p in NOT_MATRICES)
    )


def _has_fast_bfloat16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
