import shutil

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import safetensors.torch
import torch

import retrace
from retrace import Model, RetraceError
from retrace.models import export
from retrace.models.encoder import Encoder
from retrace.models.export import save_bundle
from retrace.models.matcher import Network
from retrace.navigation import bundle as bundles
from retrace.navigation.bundle import Bundle, write_bundle
from retrace.navigation.runtime import Graph


@pytest.fixture
def no_hub(monkeypatch):
    def cut_off():
        def fail(*_, **__):
            raise ConnectionError("no network")

        monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)

    return cut_off


def test_onnx_runtime_agrees_with_torch(tmp_path, rng):
    network, encoder = Network().eval(), Encoder()
    bundle = Bundle(save_bundle(network, tmp_path / "model"))
    weights = safetensors.torch.load(bundle.encoder_weights())
    assert not encoder.load_state_dict(weights, strict=False).missing_keys
    model = Model(bundle.folder)
    pictures = rng.integers(0, 256, (6, 96, 160, 3), np.uint8)
    hfov_rad = np.array([1.5], np.float32)
    # Ninety rows make a 16:9 picture, which the runtime stretches to 96.
    pictures[:] = pictures[:, :1]
    tokens = model.encode(pictures[:, :90])
    for_gpus = Graph(bundle, "encoder.onnx", bundle.encoder_weights(), ["CPUExecutionProvider"])
    sight = model.match(tokens[:1], tokens[None, 1:], hfov_rad)
    with torch.no_grad():
        exact = encoder(torch.from_numpy(pictures)).numpy().astype(float)
        assert np.abs(exact - for_gpus(pictures=pictures)["tokens"]).max() <= 1
        assert 0.01 < np.linalg.norm(exact - tokens) / np.linalg.norm(exact) < 0.2  # In 8 bits.
        poses, _, _, features, likeness = network.matcher(*map(torch.from_numpy, sight[:3]))
        ranges, _ = network.lookout(torch.from_numpy(tokens[:1]), torch.tensor([1.5]), likeness)
        scan = model.look_out(tokens[:1], hfov_rad, sight.likeness)
        assert scan.ranges == pytest.approx(ranges[0].numpy(), abs=1e-4)
        assert sight.poses == pytest.approx(poses.numpy(), abs=1e-4)
        assert model.steer(sight, {})[0] == pytest.approx(
            network.policy(features).numpy(), abs=1e-4
        )


def test_a_shipped_graph_is_used_again_only_if_its_network_is_unchanged(monkeypatch, tmp_path):
    def changed(out):
        graphs = Bundle(save_bundle(Network(), tmp_path / out))
        return [n for n in graphs.manifest.initialisers if graphs.read(n) != Bundle().read(n)]

    monkeypatch.setattr(export, "_matcher_graphs", export._matcher_graphs.__wrapped__)
    with monkeypatch.context() as patch:
        patch.delattr(export, "exported")
        assert changed("same") == []
    monkeypatch.setattr("retrace.models.matcher.WAYPOINT_UNIT", 0.101)
    assert changed("other unit") == ["policy.onnx"]
    monkeypatch.setattr("retrace.models.matcher.FEATURES", 70)
    assert changed("other shape") == ["policy.onnx"]


def test_the_shipped_model_holds_only_our_own_weights():
    bundle = Bundle()
    assert (
        safetensors.torch.load(bundle.read("weights.safetensors")).keys()
        == Network().state_dict().keys()
    )
    assert sum(file.stat().st_size for file in bundle.folder.iterdir()) < 5e6


def test_an_export_needs_no_network(cli, no_hub, drive, tmp_path):
    expected = Model().encode(drive.frames[:1])
    assert cli("export", "default", "--out", tmp_path / "b") == {"bundle": str(tmp_path / "b")}
    no_hub()
    assert (Model(tmp_path / "b").encode(drive.frames[:1]) == expected).all()
    with pytest.raises(RetraceError, match="RETRACE_ENCODER_DIR"):
        Model()


def test_the_encoder_comes_from_a_folder_if_its_checksum_holds(no_hub, tmp_path, monkeypatch):
    weights = Bundle().encoder_weights()
    no_hub()
    monkeypatch.setenv(bundles.ENCODER_DIR_VARIABLE, str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(weights)
    assert Bundle().encoder_weights() == weights
    (tmp_path / "model.safetensors").write_bytes(weights[:-1])
    with pytest.raises(RetraceError, match="checksum"):
        Model()


@pytest.mark.parametrize("name", ["bundle.json", "weights.safetensors", "policy.onnx"])
def test_a_damaged_bundle_is_refused_by_file(name, tmp_path):
    folder = shutil.copytree(bundles.SHIPPED, tmp_path / "b")
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(RetraceError, match=name):
        Model(folder)


@pytest.mark.parametrize(
    "change", [{"token_grid": (6, 10)}, {"window_m": (0.0,)}, {"policy_inputs": ("poses",)}]
)
def test_a_manifest_that_does_not_fit_its_graphs_is_refused_by_file(change, tmp_path):
    whole = Bundle()
    files = {name: whole.read(name) for name in whole.manifest.sha256}
    folder = write_bundle(tmp_path / "model", whole.manifest.model_copy(update=change), files)
    with pytest.raises(RetraceError, match=str(folder)):
        Model(folder)


def test_a_policy_gets_the_inputs_and_state_that_its_bundle_declares(route, drive, tmp_path):
    counter = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        counter (float[B] hfov_rad, float[B, 5, 3] count)
            => (float[B, 5, 3] waypoints, float[B, 5, 3] next_count) {
            next_count = Add(count, hfov_rad)
            waypoints = Identity(next_count)
        }""")
    shipped = Bundle()
    changes = {
        "policy_inputs": ("hfov_rad",),
        "policy_state": {"count": (5, 3)},
        "initialisers": shipped.manifest.initialisers | {"policy.onnx": ()},
    }
    files = {name: shipped.read(name) for name in shipped.manifest.sha256}
    files["policy.onnx"] = counter.SerializeToString()
    write_bundle(tmp_path / "b", shipped.manifest.model_copy(update=changes), files)
    *_, before, last = retrace.replay(route, drive.frames[:5], model=tmp_path / "b")
    assert last.waypoints - before.waypoints == pytest.approx(np.radians(110), abs=1e-5)


def test_a_robot_asks_for_tensorrt_with_a_cache_and_reports_what_it_really_got(
    tmp_path, monkeypatch
):
    """There is no GPU here, so ONNX Runtime falls back to the CPU, as a broken install would."""
    asked, session = [], onnxruntime.InferenceSession

    def falling_back(graph, options, providers):
        asked.append(providers)
        return session(graph, options, ["CPUExecutionProvider"])

    names = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    monkeypatch.setattr(onnxruntime, "InferenceSession", falling_back)
    model = Model(engine_cache=tmp_path)
    model.warm_up()
    (first, options), *rest = asked[0]
    assert [first, *rest] == names
    assert options["trt_engine_cache_enable"]
    assert options["trt_engine_cache_path"] == str(next(tmp_path.glob(f"{model.id}-*")))
    assert model.provider == "CPUExecutionProvider"
