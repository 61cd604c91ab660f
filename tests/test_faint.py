"""Subgoal policies: their training terms, their bundles, and the import of published weights."""

import argparse
import json
import math
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from PIL import Image

from retrace.errors import RetraceError
from retrace.models import diffusion
from retrace.models.checkpoints import read_tensors
from retrace.models.design import ARCHITECTURES, Design
from retrace.models.export import load_network, save_bundle
from retrace.models.fusion import FUSIONS
from retrace.models.published import import_faint
from retrace.models.subgoal import build
from retrace.navigation.bundle import Bundle

SMALL = {
    "encoder": "vit-tiny",
    "encoder_blocks": 4,
    "layers": 1,
    "width_px": 80,
    "height_px": 48,
    "places": "resnet18",
    "places_width_px": 64,
}
DESIGNS = {
    **{name: {"architecture": name} for name in ARCHITECTURES if name not in ("matcher", "faint")},
    **{name: {"architecture": "faint", "fusion": name} for name in FUSIONS},
    "efficientnet": {"architecture": "faint", "encoder": "efficientnet-b0", "encoder_blocks": 6},
    "dinov2": {"architecture": "faint", "encoder": "dinov2-small", "encoder_blocks": 1},
}


def small(name, *, pretrained=False):
    torch.manual_seed(0)
    return build(Design(**SMALL | DESIGNS[name]), pretrained=pretrained)


def pictures(policy, *shape):
    width, height = policy.encoder.picture_px
    coarse = torch.randint(256, (*shape, 1, width, 3), dtype=torch.uint8)
    return coarse.repeat_interleave(height, -3)


def graph(bundle, name, *, float_input=False):
    """One of a bundle's graphs, as a function. It can be made to take fractions of a level."""
    model = onnx.load_from_string(bundle.read(f"{name}.onnx"))
    if float_input:
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    file = name if name in ("encoder", "places") else "weights"
    arrays = safetensors.numpy.load(bundle.read(f"{file}.safetensors"))
    names = list(bundle.manifest.initialisers[f"{name}.onnx"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(arrays[key]) for key in names]
    options.add_external_initializers(names, values)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.borrowed = values
    return lambda **inputs: session.run(None, {k: np.asarray(v) for k, v in inputs.items()})


def stream(tick, bundle, frames, keyframes):
    """Feed tokens (T, B, ...) a tick at a time, and return the last answer."""
    shapes = bundle.manifest.policy_state.values()
    history, ticks = (np.zeros((len(keyframes), *shape), np.float32) for shape in shapes)
    for tokens in frames:
        answer, history, ticks = tick(
            tokens=tokens, keyframe_tokens=keyframes, history=history, ticks=ticks
        )
    return answer


def test_faint_has_the_published_number_of_parameters():
    parameters = list(build(Design(architecture="faint"), pretrained=False).parameters())
    assert sum(p.numel() for p in parameters) == 12_434_596
    assert sum(p.numel() for p in parameters if p.requires_grad) == 6_910_180


@pytest.mark.parametrize("name", DESIGNS)
def test_every_trained_parameter_learns_and_a_foreign_goal_teaches_no_path(name):
    policy = small(name).train()
    assert not any(module.training for module in policy.encoder.modules())
    tokens = policy.encoder(pictures(policy, 4)).half().float()

    def losses(reachable):
        with torch.autocast("cpu", torch.bfloat16):
            history = policy.remember(tokens)[:, None].expand(-1, 6, -1)
            labels = torch.rand(4, 5, 3) / 4, torch.arange(4.0), torch.full((4,), reachable)
            return policy.losses(history, tokens, tokens.flip(0), *labels)

    sum(losses(True).values()).backward()
    for key, parameter in policy.named_parameters():
        assert parameter.requires_grad != key.startswith("encoder.")
        assert not parameter.requires_grad or 0 < parameter.grad.abs().sum() < math.inf, key
    taught = {term for term, value in losses(False).items() if value > 0}
    assert taught == ({"distance"} if policy.picks_subgoals else set())


@pytest.mark.parametrize("name", DESIGNS)
@torch.no_grad()
def test_a_bundle_streams_what_torch_computes_from_six_frames(name, tmp_path):
    policy = small(name, pretrained=True).eval()
    for parameter in policy.parameters():  # So that no two are equal, and outputs depend on inputs.
        parameter.add_(0.02 * parameter.requires_grad * torch.randn_like(parameter))
    bundle = Bundle(save_bundle(policy, tmp_path / "model"))
    rgb = pictures(policy, 4 * 3)
    tokens = policy.encoder(rgb)
    np.testing.assert_allclose(graph(bundle, "encoder")(pictures=rgb)[0], tokens, atol=2e-4)
    frames, goals = tokens.unflatten(0, (4, 3)).split(2)
    keyframes = goals.transpose(0, 1)
    history = torch.stack([policy.remember(frames[i]) for i in (0, 0, 0, 0, 0, 1)], 1)
    expected = policy.steer(history, frames[1], goals[0], torch.ones(3, 1))
    waypoints = stream(graph(bundle, "policy"), bundle, frames, keyframes)
    np.testing.assert_allclose(waypoints, expected, atol=1e-4)
    assert (bundle.manifest.subgoals.places_px is None) == policy.picks_subgoals
    if policy.picks_subgoals:
        steps = torch.stack([policy.distance(history, frames[1], goal) for goal in goals], 1)
        distances = stream(graph(bundle, "distances"), bundle, frames, keyframes)
        np.testing.assert_allclose(distances, steps, atol=1e-4)
    again = save_bundle(load_network(bundle.folder), tmp_path / "again")
    assert Bundle(again).id == bundle.id


def test_policies_on_one_encoder_share_its_files_and_know_a_place_again(tmp_path, drive):
    first, second = (
        Bundle(save_bundle(small(name, pretrained=True), tmp_path / name))
        for name in ("cross", "none")
    )
    for file in ("encoder.onnx", "encoder.safetensors"):
        assert first.read(file) == second.read(file)
    size, frames = first.manifest.subgoals.places_px, drive.frames
    views = [Image.fromarray(frames[i]).resize(size) for i in (0, 1, len(frames) // 2)]
    ((here, next_door, far),) = graph(first, "places")(pictures=np.stack(views))
    assert here @ here == pytest.approx(1, abs=1e-5)
    assert here @ next_door > here @ far


def test_a_perfect_denoiser_gives_the_path_through_samples_of_the_trained_spread():
    path, spreads = torch.rand(1, 2, 5), []

    class Perfect(diffusion.Diffusion):
        def forward(self, noisy, step, condition):
            signal = torch.tensor(diffusion.SIGNAL)[step + 1, None, None]
            noise = (noisy - signal.sqrt() * path) / (1 - signal).sqrt()
            spreads.append(noise.square().mean().item())
            return noise

    head, condition = Perfect(8, (8, 8, 8)), torch.zeros(2000, 8)
    sampled = head.sample(condition, torch.randn(2000, diffusion.STEPS, 2, 5))
    assert (sampled - path).abs().max() < 1e-4
    assert spreads == pytest.approx([1] * diffusion.STEPS, abs=0.06)
    assert head.errors(path.expand(2000, -1, -1), condition).max() < 1e-6


def noise(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


@pytest.fixture(scope="module")
def parity(shared_data):
    return json.loads((shared_data / "faint-parity.json").read_text())


@pytest.fixture(scope="module")
def authors_state(parity):
    state = {}
    for key, shape in parity["shapes"].items():
        value = noise(key, shape)
        if not key.endswith("weight"):
            value = 0.1 * value
        else:
            value = value / math.sqrt(math.prod(shape[1:])) if shape[1:] else 1 + 0.1 * value
        state[key] = torch.tensor(value, dtype=torch.float32)
    aliases = [key for key in state if key.startswith("obs_encoder")]
    return state | {key.replace("obs_", "goal_"): state[key] for key in aliases}


class Tree(torch.nn.Module):
    """A module with these keys, to trace."""

    def __init__(self, state):
        super().__init__()
        for name in dict.fromkeys(key.partition(".")[0] for key in state):
            if name in state:
                self.register_parameter(name, torch.nn.Parameter(state[name]))
            else:
                inner = [key for key in state if key.startswith(f"{name}.")]
                self.add_module(name, Tree({key[len(name) + 1 :]: state[key] for key in inner}))

    def forward(self, x):
        return x + 1


def save_torchscript(state, path):
    wrapper = Tree({f"net.{key}": value for key, value in state.items()})
    torch.jit.trace(wrapper, torch.zeros(1), check_trace=False).save(path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@torch.no_grad()
def test_faint_parity(parity, authors_state, tmp_path):
    save_torchscript(authors_state, tmp_path / "faint.pt")
    out = import_faint(tmp_path / "faint.pt", tmp_path / "model", kind="sim", places="resnet18")
    policy, bundle = load_network(out), Bundle(out)
    encode, tick = graph(bundle, "encoder", float_input=True), graph(bundle, "policy")
    for case, expected in enumerate(parity["outputs"]):
        seven = (
            noise(f"observations{case}", (6, 3, 224, 224)),
            noise(f"goal{case}", (1, 3, 224, 224)),
        )
        normalised = 0.5 * torch.tensor(np.concatenate(seven), dtype=torch.float32)
        levels = 127.5 * (normalised + 1).permute(0, 2, 3, 1)
        frames, goal = policy.encoder(levels).split(6)
        poses = policy.poses(policy.remember(frames)[None], frames[-1:], goal)
        np.testing.assert_allclose(poses[0], expected, atol=parity["tolerance"], rtol=0)

        tokens = np.stack([encode(pictures=picture[None])[0] for picture in levels])
        x_m, y_m, yaw_rad = stream(tick, bundle, tokens[:6], tokens[6:])[0].T
        streamed = np.stack([x_m, y_m, np.cos(yaw_rad), np.sin(yaw_rad)], 1)
        np.testing.assert_allclose(streamed, expected, atol=parity["tolerance"], rtol=0)


def test_the_published_real_model_comes_with_its_unit_controller_and_terms(
    authors_state, cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("RETRACE_ENCODER_DIR", str(tmp_path))
    torch.save(authors_state, tmp_path / "faint-real.pt")
    result = cli("models", "import", "real", "--places", "resnet18", "--out", tmp_path / "model")
    policy = load_network(result["bundle"])
    assert (policy.output_unit_m, policy.controller) == (pytest.approx(0.0775), "bearing")
    assert "non-commercial" in result["terms"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seq_encoder.cls_token": None}, "missing: seq_encoder.cls_token"),
        ({"distance.weight": torch.ones(1)}, "unexpected: distance.weight"),
        ({"output_projection.bias": torch.ones(32)}, r"bias is \(32,\) and not \(20,\)"),
        ({"output_projection.bias": torch.full((20,), math.nan)}, "not finite: output_projection"),
        ({"goal_encoder.encoder.backbone.model.layernorm.bias": torch.ones(192)}, "differently"),
    ],
)
def test_another_network_is_refused_by_key(changes, message, authors_state, tmp_path):
    state = {key: value for key, value in (authors_state | changes).items() if value is not None}
    torch.save(state, tmp_path / "other.pt")
    with pytest.raises(RetraceError, match=message):
        import_faint(tmp_path / "other.pt", tmp_path / "model", kind="sim", places="resnet18")


def test_an_import_asks_for_what_it_cannot_know(refusal, tmp_path):
    (file := tmp_path / "notes.pt").write_text("not a checkpoint")
    command = "models", "import", "--out", tmp_path / "model"
    assert "--kind sim or --kind real" in refusal(*command, file)
    assert "cannot read the checkpoint" in refusal(*command, file, "--kind", "sim")
    assert "there is no file" in refusal(*command, tmp_path / "absent.pt")
    assert "leave --kind out" in refusal(*command, "sim", "--kind", "real")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_every_format_is_read_and_no_code_in_it_runs(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    state = {"a.0.weight": torch.rand(4, 3)[1:].T, "a.bias": torch.rand(2).half()}
    wrapped = {f"net.{key}": value.contiguous() for key, value in state.items()}
    save_torchscript(state, tmp_path / "script")
    torch.save(Tree(wrapped).state_dict(), tmp_path / "bare")
    safetensors.torch.save_file(wrapped, tmp_path / "safe")
    extras = [Marker(), argparse.Namespace(rate=np.float64(1)), {tmp_path}, torch.get_rng_state()]
    torch.save({"state_dict": wrapped, "hyper_parameters": extras}, tmp_path / "lightning")
    for name in ("script", "bare", "safe", "lightning"):
        torch.testing.assert_close(read_tensors(tmp_path / name), wrapped)
    assert not (tmp_path / "ran").exists()


def test_the_attention_figure_follows_a_shifted_picture(cli, refusal, drive, tmp_path):
    model = save_bundle(small("cross", pretrained=True), tmp_path / "model")
    view = Image.fromarray(drive.frames[0]).resize((384, 192))
    view.crop((0, 0, 320, 192)).save(picture := tmp_path / "picture.png")
    view.crop((64, 0, 384, 192)).save(goal := tmp_path / "goal.png")
    command = picture, goal, "--out", tmp_path / "figure.png"
    assert "no cross-attention" in refusal("models", "attention", "default", *command)
    matches = cli("models", "attention", model, *command)["matches"]
    shifts = [np.subtract(match["picture"], match["goal"]) for match in matches]
    assert len(shifts) == 6
    assert np.median(shifts, 0) == pytest.approx([0.2, 0])
    assert Image.open(tmp_path / "figure.png").size == (1212, 388)
    assert "--force" in refusal("models", "attention", model, *command)
