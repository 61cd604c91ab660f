"""Our encoders against transformers', and their loaders on files with the published keys."""

import re

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

from retrace.errors import RetraceError, UnavailableError
from retrace.models import encoders, places, weights
from retrace.models.design import Design
from retrace.models.efficientnet import Summariser
from retrace.models.encoders import HALVES, IMAGENET
from retrace.navigation.bundle import ENCODER_DIR_VARIABLE

TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
TIMM_TO_TRANSFORMERS = (
    ("cls_token", "embeddings.cls_token"),
    ("pos_embed", "embeddings.position_embeddings"),
    ("patch_embed.proj", "embeddings.patch_embeddings.projection"),
    ("^norm", "layernorm"),
    ("blocks", "encoder.layer"),
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
    ("attn.proj", "attention.output.dense"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(ENCODER_DIR_VARIABLE, str(tmp_path))
    return tmp_path


def pretrained(name, **design):
    encoder = encoders.Patches(Design(encoder=name, **design))
    encoders.load_pretrained(encoder)
    return encoder


def pictures(width, height, statistics):
    """Smooth random pictures as uint8, and as transformers takes them."""
    coarse = torch.rand(2, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    rgb = (255 * F.interpolate(coarse, (height, width), mode="bilinear")).byte()
    mean, deviation = torch.tensor(statistics)[..., None, None]
    return rgb.permute(0, 2, 3, 1), (rgb / 255 - mean) / deviation


def renamed(state, renames):
    for pattern, replacement in renames:
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def theirs(kind, config, state, **options):
    model, report = kind.from_pretrained(
        None, config=config, state_dict=dict(state), output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    return model.eval()


@pytest.fixture(scope="module")
def tiny():
    """timm's ViT-tiny under transformers' keys, which are also Theia's."""
    state = renamed(weights.read(encoders.ENCODERS["vit-tiny"].source), TIMM_TO_TRANSFORMERS)
    for key in [key for key in state if "qkv" in key]:
        for name, part in zip(("query", "key", "value"), state.pop(key).chunk(3), strict=True):
            state[key.replace("attn.qkv", f"attention.attention.{name}")] = part.clone()
    return {key: value for key, value in state.items() if not key.startswith("head")}


def as_theia(state):
    return renamed(state, [("^", "backbone.model.")]) | {"translator.head.weight": torch.ones(2)}


@pytest.mark.parametrize(("name", "eps"), [("vit-tiny", 1e-6), ("theia-cdiv", 1e-12)])
def test_a_tiny_vit_agrees_with_transformers(name, eps, tiny, folder):
    safetensors.torch.save_file(as_theia(tiny), folder / "theia-cdiv.safetensors")
    config = transformers.ViTConfig(**TINY, layer_norm_eps=eps)
    reference = theirs(transformers.ViTModel, config, tiny, add_pooling_layer=False)
    encoder, (rgb, x) = pretrained(name, width_px=110, height_px=66), pictures(112, 64, HALVES)
    assert (encoder.picture_px, encoder.grid) == ((112, 64), (7, 4))
    expected = reference(x, interpolate_pos_encoding=True, output_hidden_states=True)
    torch.testing.assert_close(encoder(rgb), expected.last_hidden_state[:, 1:], atol=1e-3, rtol=0)
    cut = pretrained(name, width_px=112, height_px=64, encoder_blocks=6)
    halfway = F.layer_norm(expected.hidden_states[6][:, 1:], (192,), eps=eps)
    torch.testing.assert_close(cut(rgb), halfway, atol=1e-3, rtol=0)
    assert ("non-commercial" in encoder.terms) == name.startswith("theia")


def test_dinov2_agrees_with_transformers():
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    state = weights.read(encoders.ENCODERS["dinov2-small"].source)
    encoder = pretrained("dinov2-small", width_px=112, height_px=64)
    rgb, x = pictures(112, 70, IMAGENET)
    expected = theirs(transformers.Dinov2Model, config, state)(x).last_hidden_state[:, 1:]
    assert encoder.picture_px == (112, 70)
    torch.testing.assert_close(encoder(rgb), expected, atol=1e-3, rtol=0)


def test_efficientnet_agrees_with_transformers():
    """Theirs pads as TensorFlow does and timm's weights want it even, so that is changed."""
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, batch_norm_eps=1e-5
    )
    reference = transformers.EfficientNetModel(config).eval()
    for module in reference.modules():
        if isinstance(module, torch.nn.ZeroPad2d):
            module.padding = (max(module.padding),) * 4
    state = weights.read(encoders.ENCODERS["efficientnet-b0"].source)

    def place(key):  # In the order of transformers' layers.
        layers = "conv_stem conv_pw bn1 conv_dw bn2 se.conv_reduce se.conv_expand conv_pwl bn3"
        if key.startswith("blocks.0.0"):
            layers = "conv_dw bn1 se.conv_reduce se.conv_expand conv_pw bn2"
        if not key.startswith("blocks"):
            layers = "conv_stem bn1 conv_head bn2"
        block, layer, part = re.fullmatch(r"(blocks\.\d\.\d\.)?(.*)\.(\w+)", key).groups()
        parts = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
        start = block or ("a" if layer in ("conv_stem", "bn1") else "z")
        return start, layers.split().index(layer), parts.index(part)

    ordered = [state[key] for key in sorted((k for k in state if "classifier" not in k), key=place)]
    reference.load_state_dict(dict(zip(reference.state_dict(), ordered, strict=True)))
    rgb, x = pictures(128, 64, IMAGENET)
    expected = reference(x, output_hidden_states=True)
    for blocks, features in ((0, expected.last_hidden_state), (6, expected.hidden_states[6])):
        encoder = pretrained("efficientnet-b0", width_px=128, height_px=64, encoder_blocks=blocks)
        tokens = F.layer_norm(features.flatten(2).mT, (encoder.width,))
        torch.testing.assert_close(encoder(rgb), tokens, atol=1e-3, rtol=0)
    assert encoder.grid == (8, 4)


def test_a_stack_of_equal_pictures_starts_out_looking_like_one():
    one, two = Summariser(3, 1, (64, 32), 8).eval(), Summariser(3, 2, (64, 32), 8).eval()
    encoders.load_pretrained(torch.nn.ModuleList([one, two]))
    _, x = pictures(64, 32, IMAGENET)
    torch.testing.assert_close(two.net(x.repeat(1, 2, 1, 1)), one.net(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["resnet18", "eigenplaces"])
def test_place_descriptors_agree_with_transformers(name, folder):
    state = weights.read(places.SOURCES["resnet18"])
    state = {key: value for key, value in state.items() if not key.startswith("fc")}
    power, projection = torch.tensor([2.5]), torch.nn.Linear(512, 512)
    layers = [(f"^layer{n}", f"backbone.{n + 3}") for n in (1, 2, 3, 4)]
    released = renamed(state, [("^conv1", "backbone.0"), ("^bn1", "backbone.1"), *layers])
    released |= projection.state_dict(prefix="aggregation.3.") | {"aggregation.1.p": power}
    torch.save(released, folder / "ResNet18_512_eigenplaces.pth")
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    renames = (
        ("^conv1", "embedder.embedder.convolution"),
        ("^bn1", "embedder.embedder.normalization"),
        (r"^layer(\d)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers"),
        (r"conv(\d)", lambda found: f"layer.{int(found[1]) - 1}.convolution"),
        (r"bn(\d)", lambda found: f"layer.{int(found[1]) - 1}.normalization"),
        ("downsample.0", "shortcut.convolution"),
        ("downsample.1", "shortcut.normalization"),
    )
    rgb, x = pictures(160, 90, IMAGENET)
    features = theirs(transformers.ResNetModel, config, renamed(state, renames))(x)[0]
    p, project = (2.5, projection) if name == "eigenplaces" else (3, torch.nn.Identity())
    pooled = F.lp_pool2d(F.normalize(features).clamp(min=1e-6), p, (3, 5)) / 15 ** (1 / p)
    network = places.Places(name).eval()
    network.load_state_dict(places.pretrained(name))
    torch.testing.assert_close(network(rgb), F.normalize(project(pooled.flatten(1))))


def test_a_file_with_other_keys_is_refused_by_key(tiny, folder):
    state = as_theia(tiny) | {"backbone.model.pooler.weight": torch.ones(2)}
    del state["backbone.model.encoder.layer.11.output.dense.bias"]
    safetensors.torch.save_file(state, folder / "theia-cddsv.safetensors")
    with pytest.raises(RetraceError, match=r"missing: \S+11.output.dense.bias; unexp.*pooler"):
        pretrained("theia-cddsv", encoder_blocks=2)


def test_a_pinned_file_must_match_its_checksum(tiny, folder):
    safetensors.torch.save_file(tiny, folder / "dinov2-small.safetensors")
    with pytest.raises(RetraceError, match="checksum"):
        pretrained("dinov2-small")


def test_weights_that_cannot_be_had_name_the_fix(folder, monkeypatch, request):
    def fail(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    monkeypatch.setattr("urllib.request.urlopen", fail)
    monkeypatch.setenv("RETRACE_HOME", str(folder))
    weights.obtainable.cache_clear()
    request.addfinalizer(weights.obtainable.cache_clear)
    (folder / "theia-cdiv.safetensors").touch()
    assert encoders.available("theia-cdiv")
    assert not encoders.available("theia-cddsv")
    assert not places.available("eigenplaces")
    with pytest.raises(UnavailableError, match=r"theia-cddsv\.safetensors.*RETRACE_ENCODER_DIR"):
        pretrained("theia-cddsv")


def test_a_released_file_is_downloaded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("RETRACE_HOME", str(tmp_path / "home"))
    torch.save({"p": torch.ones(1)}, released := tmp_path / "released.pth")
    source = weights.Source("kept.pth", released.as_uri())
    weights.fetch(source)
    released.unlink()
    assert weights.read(source) == {"p": 1}


def test_more_blocks_than_a_vit_has_are_refused():
    with pytest.raises(RetraceError, match="lower encoder_blocks"):
        encoders.Patches(Design(encoder="vit-tiny", encoder_blocks=14))
