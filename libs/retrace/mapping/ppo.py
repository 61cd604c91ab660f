"""Training the global policy by PPO, for the floor that each of its goals brings into view."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from retrace.geometry import Array
from retrace.mapping.agent import Agent, Parts
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.driving import Venue
from retrace.mapping.fitting import Session
from retrace.mapping.networks import GlobalPolicy, log_probability
from retrace.mapping.recipes import SIZES, Pretraining
from retrace.mapping.rover import Noise

REWARD_PER_M2, DISCOUNT = 0.02, 0.99
LEARNING_RATE, EPOCHS, CLIP, GRADIENT_NORM = 2.5e-5, 4, 0.2, 0.5
VALUE_WEIGHT, ENTROPY_WEIGHT = 0.5, 0.001


def train_goals(venues: Sequence[Venue], settings: Pretraining, session: Session) -> GlobalPolicy:
    """It drives with depth maps and the deterministic local policy, without noise."""
    policy = GlobalPolicy(sizes := SIZES[settings.networks])
    minibatches = math.ceil(settings.ppo_episodes / 2)
    waiting: list[list[Tensor]] = []

    def loss(rng: np.random.Generator, _progress: float) -> Tensor:
        if not waiting:
            drawn = rng.integers(len(venues), size=settings.ppo_episodes)
            episodes = [_episode(policy, venues[index], rng) for index in drawn]
            *steps, values, returns = map(torch.cat, zip(*episodes, strict=True))
            gains = returns - values
            columns = [*steps, returns, (gains - gains.mean()) / (gains.std() + 1e-5)]
            for _ in range(EPOCHS):
                for picks in torch.randperm(len(gains)).tensor_split(minibatches):
                    waiting.append([column[picks] for column in columns])
        return clipped_loss(policy, *waiting.pop())

    iterations = settings.ppo_updates * EPOCHS * minibatches
    session.fit(policy, loss, iterations, LEARNING_RATE * sizes.pace, GRADIENT_NORM)
    return policy


def clipped_loss(
    policy: GlobalPolicy,
    maps: Tensor,
    headings_rad: Tensor,
    chosen: Tensor,
    old_log_probabilities: Tensor,
    returns: Tensor,
    advantages: Tensor,
) -> Tensor:
    choices, values = policy(maps, headings_rad)
    ratios = (log_probability(choices, chosen) - old_log_probabilities).exp()
    gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    value_loss, entropy = (values - returns).square().mean() / 2, policy.log_deviation.sum()
    return VALUE_WEIGHT * value_loss - gain.mean() - ENTROPY_WEIGHT * entropy


def _episode(policy: GlobalPolicy, venue: Venue, rng: np.random.Generator) -> list[Tensor]:
    """What `GlobalPolicy.choose` noted of each goal, and the return from it on."""
    notes, covered_m2, count = [], [], venue.settings.ppo_goals

    def goal(agent: Agent) -> Array:
        goal_m, noted = policy.choose(agent)
        notes.append(noted)
        covered_m2.append(agent.rover.coverage_m2())
        return goal_m

    with venue.opened() as ground:
        parts = Parts(goal=goal, replan_steps=venue.settings.replan_steps)
        drive = venue.agent(ground, rng, Noise(), parts, PoseCorrector()).explore()
        while len(notes) <= count:
            next(drive)
    rewards = REWARD_PER_M2 * np.diff(covered_m2)
    returns = [rewards[first:] @ DISCOUNT ** np.arange(count - first) for first in range(count)]
    return [*map(torch.cat, zip(*notes[:count], strict=True)), torch.tensor(returns).float()]
