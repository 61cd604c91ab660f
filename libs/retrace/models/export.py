"""Torch to bundle, and back."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from retrace.errors import RetraceError, describe
from retrace.files import PathLike
from retrace.models import encoder, matcher, places, subgoal
from retrace.models.design import Design, PlacesName
from retrace.models.quantise import quantised
from retrace.models.streaming import Ranging, Steering
from retrace.models.subgoal import FRAMES, SubgoalPolicy
from retrace.models.tracing import Graph, computes, exported, traced
from retrace.navigation.bundle import (
    ENCODER_FILE,
    PLACES_FILE,
    SHIPPED,
    WEIGHTS_FILE,
    Bundle,
    Manifest,
    Subgoals,
    write_bundle,
)

MANIFEST = Manifest(
    architecture="matcher",
    encoder=encoder.SOURCE,
    picture_px=(encoder.COLUMNS * encoder.PATCH_PX, encoder.ROWS * encoder.PATCH_PX),
    token_grid=(encoder.COLUMNS, encoder.ROWS),
    window_m=matcher.WINDOW_M,
    policy_inputs=("features",),
)
MATCHER_OUTPUTS = ["poses", "spreads", "near_logits", "features", "likeness"]
POLICY_PREFIX = "policy."  # Of a subgoal policy's weights, which is how a tick names them.


def save_bundle(network: matcher.Network | SubgoalPolicy, out: Path) -> Path:
    # Building networks to trace must not move a run's random state.
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        if isinstance(network, SubgoalPolicy):
            manifest, graphs, weights = _subgoal_parts(network)
        else:
            manifest, graphs = MANIFEST, _matcher_graphs()
            weights = {WEIGHTS_FILE: _serialised(network.state_dict())}
    initialisers = {name: graph.weights for name, graph in graphs.items()}
    files = {name: graph.data for name, graph in graphs.items()} | weights
    return write_bundle(out, manifest.model_copy(update={"initialisers": initialisers}), files)


def load_network(model: PathLike | None = None) -> matcher.Network | SubgoalPolicy:
    """The network that a bundle was saved from, in evaluation mode. Nothing is fetched."""
    bundle = Bundle(model)
    weights, subgoals = safetensors.torch.load(bundle.read(WEIGHTS_FILE)), bundle.manifest.subgoals
    network: matcher.Network | SubgoalPolicy
    if subgoals is None:
        network = matcher.Network()
    else:
        design: dict[str, Any] = bundle.manifest.design
        network = subgoal.build(Design(**design), pretrained=False)
        network.controller = subgoals.controller
        if subgoals.places_px:
            network.place_weights = safetensors.torch.load(bundle.read(PLACES_FILE))
        frozen = safetensors.torch.load(bundle.read(ENCODER_FILE))
        weights = {key.removeprefix(POLICY_PREFIX): value for key, value in weights.items()}
        weights |= {f"encoder.{key}": value for key, value in frozen.items()}
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise RetraceError(
            f"the weights in {bundle.folder} do not fit its architecture ({describe(error)}); use "
            "the version of Retrace that wrote it"
        ) from None
    return network.eval()


def _subgoal_parts(policy: SubgoalPolicy) -> tuple[Manifest, dict[str, Graph], dict[str, bytes]]:
    design, (graphs, frame_width) = policy.design, _subgoal_graphs(policy.design)
    trained = {
        POLICY_PREFIX + key: value
        for key, value in policy.state_dict().items()
        if not key.startswith("encoder.")
    }
    weights = {WEIGHTS_FILE: trained, ENCODER_FILE: policy.encoder.state_dict()}
    places_px = None if policy.picks_subgoals else places.picture_px(design)
    if places_px:
        graphs = graphs | {"places.onnx": _places_graph(design.places, places_px)}
        weights[PLACES_FILE] = policy.place_weights or places.pretrained(design.places)
    manifest = Manifest(
        architecture=design.architecture,
        subgoals=Subgoals(
            node_gap_s=design.node_gap_s, places_px=places_px, controller=policy.controller
        ),
        design=design.model_dump(),
        terms=policy.encoder.terms,
        picture_px=policy.encoder.picture_px,
        token_grid=policy.encoder.grid,
        window_m=(0.0,),
        policy_inputs=("tokens", "keyframe_tokens"),
        policy_state={"history": (FRAMES - 1, frame_width), "ticks": (1,)},
    )
    return manifest, graphs, {name: _serialised(state) for name, state in weights.items()}


@functools.cache
def _subgoal_graphs(design: Design) -> tuple[dict[str, Graph], int]:
    """The graphs, and the width of a remembered frame."""
    policy = subgoal.build(design, pretrained=False).eval()
    pictures = _pictures(policy.encoder.picture_px)
    with torch.no_grad():
        tokens = policy.encoder(**pictures)
        frame_width = policy.remember(tokens).shape[1]
    inputs = {
        "tokens": tokens,
        "keyframe_tokens": torch.stack([tokens] * 3, 1),
        "history": torch.zeros(2, FRAMES - 1, frame_width),
        "ticks": torch.zeros(2, 1),
    }
    state = ["next_history", "next_ticks"]
    graphs = {
        "encoder.onnx": traced(policy.encoder, pictures, ["tokens"]),
        "policy.onnx": traced(Steering(policy), inputs, ["waypoints", *state]),
    }
    if policy.picks_subgoals:
        graphs["distances.onnx"] = traced(Ranging(policy), inputs, ["distances", *state])
    return graphs, frame_width


@functools.cache
def _places_graph(name: PlacesName, picture_px: tuple[int, int]) -> Graph:
    return traced(places.Places(name), _pictures(picture_px), ["descriptors"])


@functools.cache
def _matcher_graphs() -> dict[str, Graph]:
    """Exporting takes many seconds, so a shipped graph serves unless its network was edited."""
    shipped, count = Bundle(SHIPPED), len(matcher.WINDOW_M)

    def graph(name: str, module: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> Graph:
        prefix, file = "" if name == "encoder" else f"{name}.", f"{name}.onnx"
        known = Graph(shipped.read(file), shipped.manifest.initialisers[file])
        call = module.eval(), prefix, inputs, outputs
        return known if computes(known, *call) else exported(*call)

    tokens = torch.randint(-64, 64, (2, 1 + count, matcher.TOKENS, encoder.WIDTH), dtype=torch.int8)
    live, lens = {"tokens": tokens[:, 0].clone()}, {"hfov_rad": torch.tensor([1.2, 1.9])}
    pairs = live | {"keyframe_tokens": tokens[:, 1:].clone()} | lens
    view = live | lens | {"likeness": torch.rand(2, count, matcher.TOKENS)}
    features = {"features": torch.randn(2, count, matcher.FEATURES)}
    floats = graph("encoder", encoder.Encoder(), _pictures(MANIFEST.picture_px), ["tokens"])
    lookout = matcher.Lookout(matcher.Surfaces())
    return {
        "encoder.onnx": floats,
        "encoder-int8.onnx": Graph(quantised(floats.data), floats.weights),
        "lookout.onnx": graph("lookout", lookout, view, ["ranges", "new"]),
        "matcher.onnx": graph("matcher", matcher.Matcher(), pairs, MATCHER_OUTPUTS),
        "policy.onnx": graph("policy", matcher.Policy(), features, ["waypoints"]),
    }


def _pictures(picture_px: tuple[int, int]) -> dict[str, Tensor]:
    width, height = picture_px
    return {"pictures": torch.randint(256, (2, height, width, 3), dtype=torch.uint8)}


def _serialised(state: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({key: v.cpu().contiguous().clone() for key, v in state.items()})
