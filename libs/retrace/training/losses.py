"""What a network is taught. The default's: waypoints, keyframe poses, matches and obstacles."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from retrace.models.encoder import COLUMNS, ROWS
from retrace.models.matcher import WINDOW_M, Network, token_rays
from retrace.models.subgoal import SubgoalPolicy
from retrace.navigation.model import RANGES_M, VIEW_ASPECT

CPU_CHUNK = 4  # Pictures encoded at once, which stay in its cache.
NEAR_M, NEAR_RAD = 1.6, math.radians(75)
MATCHED = slice(len(WINDOW_M) - 2, len(WINDOW_M) + 1, 2)  # Two pairs are plenty for point matches.


def subgoal_losses(network: SubgoalPolicy, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """`batch` is a share of a `ClipBatch`."""
    frames = batch["frames"]
    with torch.no_grad():
        if frames.dtype == torch.uint8:
            chunks = torch.split(frames, CPU_CHUNK if frames.is_cpu else len(frames))
            frames = torch.cat([network.encoder(chunk) for chunk in chunks])
        tokens = frames.float()
    # Unlike indexing, this sums its gradient in a fixed order, so a resumed run ends the same.
    history = F.embedding(batch["history"], network.remember(tokens[batch["seen"]]))
    newest, goals = tokens[batch["seen"][batch["history"][:, -1]]], tokens[batch["goals"]]
    labels = (batch[name] for name in ("waypoints", "goal_steps", "reachable"))
    return network.losses(history, newest, goals, *labels)


def losses(network: Network, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weighted terms, to be summed. `batch` has the fields of `Batch`."""
    tokens, hfov_rad = batch["tokens"], batch["cameras"][:, 0]
    surfaces = network.matcher.surfaces(tokens, hfov_rad)
    poses, spreads, near_logits, features, cosines = network.matcher.with_cosines(
        tokens, batch["keyframe_tokens"], hfov_rad, surfaces
    )
    likeness = cosines.detach()[:, : len(WINDOW_M)].amax(-1) * batch["comparable"][:, None, None]
    range_logits, new_logits = network.lookout.logits(surfaces, likeness)
    log_depths = network.depth_readout(surfaces)[..., 0].float()
    waypoints = network.policy(features[:, : len(WINDOW_M)])
    with torch.autocast(poses.device.type, enabled=False):
        truth = batch["keyframe_poses"]
        reach = torch.maximum(truth[..., :2].norm(dim=-1) / NEAR_M, truth[..., 2].abs() / NEAR_RAD)
        reach = reach.masked_fill(~batch["same_world"], math.inf)
        near = reach < 1
        # Laplace likelihood. Weighting by the root of the spread keeps hard pairs in play.
        pose = ((poses - truth).abs() / spreads + spreads.log()) * spreads.detach().sqrt()
        nearness = F.binary_cross_entropy_with_logits(near_logits, near.float(), reduction="none")
        steering = F.smooth_l1_loss(waypoints, batch["waypoints"], beta=0.01, reduction="none")
        logits = cosines[:, MATCHED].float() * network.matcher.log_sharpness.exp()
        depth = (log_depths - batch["depths_m"].clamp(0.1, 8).log()).abs()
        new = F.binary_cross_entropy_with_logits(
            new_logits, batch["is_new"].float(), reduction="none"
        )
        steerable = near[:, : len(WINDOW_M)].any(1) & batch["labelled"]
        # Behind something new, a picture cannot show that it is at the right place.
        hidden = (batch["is_new"] & (batch["ranges_m"] < 1)).float().mean(1, True) > 0.7
        return {
            # With no keyframe in view there is no telling which way to turn.
            "waypoints": 10 * _mean(steering.mean((1, 2)), steerable),
            "pose": _mean(pose.mean(-1), near),
            "near": _mean(nearness, (near & ~hidden) | (reach > 1.3)),
            "match": 0.15 * _point_matches(logits, batch, reach[:, MATCHED] < 1.3),
            "depth": 0.3 * _mean(depth, batch["depths_m"] > 0),
            "range": 0.2 * _ranges(range_logits, batch["ranges_m"]),
            "new": 0.4 * _mean(new, batch["ranges_m"] < 1.8),
        }


def _ranges(logits: Tensor, ranges_m: Tensor) -> Tensor:
    """Cross-entropy over the bins. What is close counts most."""
    bins, near_m = len(RANGES_M) + 1, ranges_m.nan_to_num(9, 9)
    index = (near_m / RANGES_M[0]).log() / math.log(RANGES_M[1] / RANGES_M[0])
    entropy = -(_blend((2 * index + 1) / bins - 1, bins) * logits.log_softmax(-1)).sum(-1)
    return _mean(entropy * (1 + (near_m < 1.2)), ~ranges_m.isnan())


def _point_matches(logits: Tensor, batch: dict[str, Tensor], usable: Tensor) -> Tensor:
    """Cross-entropy against where each live token's surface point falls in the keyframe."""
    hfov, height_m, pitch, roll = batch["cameras"][:, None, None].unbind(-1)
    _, key_height_m, key_pitch, key_roll = batch["keyframe_cameras"][:, MATCHED, None].unbind(-1)
    x_m, y_m, yaw = batch["keyframe_poses"][:, MATCHED, None].unbind(-1)
    depth_m = batch["depths_m"][:, None]
    left, up = token_rays(batch["cameras"][:, 0])[:, None].unbind(-1)

    left, up = _rotated(left, up, roll)
    forward_m, up_m = _rotated(depth_m, depth_m * up, pitch)
    forward_m, left_m = _rotated(forward_m - x_m, depth_m * left - y_m, -yaw)
    forward_m, up_m = _rotated(forward_m, up_m + height_m - key_height_m, -key_pitch)
    left_m, up_m = _rotated(left_m, up_m, -key_roll)
    half_width_m = forward_m.clamp(min=1e-3) * torch.tan(hfov / 2)
    across, down = -left_m / half_width_m, -up_m * VIEW_ASPECT / half_width_m
    seen = (
        usable[..., None]
        & (depth_m > 0)
        & (forward_m > 0.1)
        & (across.abs() < 1)
        & (down.abs() < 1)
    )
    target = _blend(down, ROWS)[..., None] * _blend(across, COLUMNS)[..., None, :]
    return _mean(-(target.flatten(-2) * logits.log_softmax(-1)).sum(-1), seen)


def _blend(position: Tensor, cells: int) -> Tensor:
    """Linear weights over cells, for a position from -1 to 1. Their mean is that position."""
    index = ((position + 1) * cells / 2 - 0.5).clamp(0, cells - 1)
    return (1 - (index[..., None] - torch.arange(cells, device=index.device)).abs()).clamp(min=0)


def _rotated(a: Tensor, b: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    return a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()


def _mean(values: Tensor, where: Tensor) -> Tensor:
    """Over all shares: DDP averages over processes, so each divides by their mean count."""
    count, processes = where.sum(), 1
    if distributed.is_initialized():
        distributed.all_reduce(count)
        processes = distributed.get_world_size()
    return (values * where).sum() / (count.clamp(min=1) / processes)
