"""The checkpoints that FAINT's authors publish, as bundles."""

from pathlib import Path

import torch

from retrace.errors import RetraceError
from retrace.files import PathLike, refuse_full_folder
from retrace.models import subgoal, vit, weights
from retrace.models.checkpoints import read_tensors
from retrace.models.design import Design, PlacesName
from retrace.models.export import save_bundle
from retrace.models.weights import Source, Weights

# Metres for each unit of x and y. Real's is a tick at the authors' top speed, 0.31 m/s at 4 Hz.
UNITS_M = {"sim": 1.0, "real": 0.0775}
SOURCES = {
    kind: Source(f"faint-{kind}.pt", f"lauriasuo/FAINT-{kind.title()}", file="model_torchscript.pt")
    for kind in UNITS_M
}
_FRAME_ENCODER, _GOAL_ENCODER = "obs_encoder.encoder.", "goal_encoder.encoder."
_RENAMES = (
    (r"^compressor", "obs_compressor"),
    (r"^fusion\.compressor", "obs_goal_fuser.compressor"),
    (r"^(fusion\.blocks\.\d+)\.norm2", r"\1.norm3"),
    (r"cross_norm", "norm2"),
    (r"^fusion\.blocks", "fusion.decoder.layers"),
    (r"^fusion\.positions", "fusion.position_embeddings"),
    (r"^fusion", "obs_goal_fuser.fusion_block"),
    (r"^state_token", "seq_encoder.cls_token"),
    (r"^positions", "seq_encoder.position_embeddings.position_embeddings"),
    (r"^sequence", "seq_encoder.encoder.layers"),
    (r"\.attn\.", ".self_attn."),
    (r"\.cross\.", ".multihead_attn."),
    (r"\.proj\.", ".out_proj."),
    (r"\.qkv\.", ".in_proj_"),
    (r"mlp\.fc", "linear"),
    *((rf"^head\.{ours}\.1", f"prediction_head.fc.{n}") for ours, n in enumerate((1, 4, 7, 9))),
    (r"^head\.4", "output_projection"),
)


def import_faint(
    source: PathLike, out: PathLike, *, kind: str | None = None, places: PlacesName = "eigenplaces"
) -> Path:
    """`source` is `sim` or `real`, from the hub, or a file, whose `kind` must then be given."""
    refuse_full_folder(Path(out))
    if isinstance(source, str) and source in SOURCES:
        if kind not in (None, source):
            raise RetraceError(f"the published `{source}` is not of kind {kind}; leave --kind out")
        kind, source = source, weights.fetch(SOURCES[source])
    if not Path(source).is_file():
        raise RetraceError(f"there is no file {source}; name a checkpoint, or `sim` or `real`")
    if kind not in UNITS_M:
        raise RetraceError(
            f"{source} cannot say whether it is FAINT-Sim or FAINT-Real, whose units differ "
            "thirteenfold; give --kind sim or --kind real"
        )
    policy = subgoal.build(Design(architecture="faint", places=places), pretrained=False)
    found = _of_the_network(read_tensors(Path(source)), source)
    frozen = policy.encoder.get_submodule("net").state_dict()
    trained = {name: p for name, p in policy.named_parameters() if p.requires_grad}
    theia = {key: found.pop(key) for key in list(found) if key.startswith(_FRAME_ENCODER)}
    renames = (*vit.THEIA_TINY.renames, ("^", _FRAME_ENCODER))
    state = weights.rekeyed(found, trained, _RENAMES, str(source))
    for key, value in weights.rekeyed(theia, frozen, renames, str(source)).items():
        state[f"encoder.net.{key}"] = value
    policy.load_state_dict(state | {"output_unit_m": torch.tensor(UNITS_M[kind])})
    policy.controller = "bearing"
    return save_bundle(policy, Path(out))


def _of_the_network(found: Weights, source: PathLike) -> Weights:
    """Without a wrapper's prefix, or the second name under which the encoder is saved."""
    found = {key.removeprefix("net."): value for key, value in found.items()}
    for alias in [key for key in found if key.startswith(_GOAL_ENCODER)]:
        first = found.get(alias.replace(_GOAL_ENCODER, _FRAME_ENCODER))
        if first is not None and not torch.equal(found[alias], first):
            raise RetraceError(
                f"{source} encodes goals and frames differently ({alias}), and FAINT does not; "
                "use the published file"
            )
        if first is not None:
            del found[alias]
    return found
