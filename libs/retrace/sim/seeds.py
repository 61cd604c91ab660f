"""Which generated worlds serve which purpose."""

from retrace.errors import RetraceError

# Each purpose has its own range of world seeds, so that no seed a user picks can make them meet.
PURPOSES = ("training", "validation", "evaluation")
WORLDS_PER_SEED = 6 * 10**6
MAX_SEED = 2**32 - 1


def world_seed(purpose: str, seed: int, index: int) -> int:
    if not 0 <= seed <= MAX_SEED:
        raise RetraceError(f"the seed is {seed}; choose one from 0 to {MAX_SEED}")
    return (seed * len(PURPOSES) + PURPOSES.index(purpose)) * WORLDS_PER_SEED + index
