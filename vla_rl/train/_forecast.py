"""Before the first episode: whether an iteration's episodes fit in memory, and how long the run may take."""

import math
import time

import torch

from vla_rl._adapters.algorithm import algorithm_traits
from vla_rl._adapters.env import EnvAdapter
from vla_rl._distributed import sharding
from vla_rl._learning import Learner
from vla_rl._support import ranks
from vla_rl._support.console import duration, say
from vla_rl._support.errors import UserError
from vla_rl._support.memory import free_memory
from vla_rl.types import Observation


def forecast(
    learner: Learner,
    env: EnvAdapter,
    obs: Observation,
    keep_images: bool,
    iterations: int | None,
    max_episodes: int | None,
) -> None:
    """Decide once for the rows of `obs`, and work out from that what episodes of full length would cost."""
    started = time.perf_counter()
    with torch.no_grad(), torch.random.fork_rng([]), sharding.whole(learner.policy):
        try:
            sample = learner.policy.sample(obs, False)
        except torch.OutOfMemoryError:
            raise UserError(f"The device runs out of memory on {len(obs.state)} rows. Lower env.num_envs.") from None
    acting_seconds = (time.perf_counter() - started) / len(obs.state)

    algorithm = algorithm_traits(learner.algorithm)
    step_limit = max((limit for limit in env.step_limits if limit), default=None)
    if not algorithm.episodes_per_draw or not step_limit:
        return
    episodes = math.ceil(algorithm.episodes_per_draw / ranks.size())
    decisions = episodes * math.ceil(step_limit / sample.actions.shape[1])

    kept = [*sample.trace.values(), *(obs.images.values() if keep_images else ())]
    needed = decisions * ranks.local_size() * sum(values.nbytes for values in kept) / len(obs.state)
    free = free_memory()
    if needed > free:
        raise UserError(
            f"An iteration's frames and traces may need {needed / 1e9:.0f} GB of memory, and {free / 1e9:.0f} GB is "
            "free. Collect fewer episodes at a time (algorithm.groups or algorithm.episodes), or lower env.max_steps."
        )

    seconds = decisions * (acting_seconds + (algorithm.update_seconds or 0))
    if max_episodes:
        iterations = min(math.ceil(max_episodes / algorithm.episodes_per_draw), iterations or max_episodes)
    assert iterations
    learner.resources.expected_seconds = seconds * iterations
    say(
        f"If episodes run to their limit, the policy may need {duration(seconds)} an iteration and "
        f"{duration(seconds * iterations)} in all, beside the simulator's time."
    )
