"""The settings of `train`."""

from collections.abc import Sequence
from dataclasses import dataclass

from vla_rl._settings.data import Data, check_data
from vla_rl._settings.fields import MAX_SEED, setting
from vla_rl._settings.runs import ResumeSettings

AUDIT_MODES = ("require", "warn", "skip")
TRACKERS = ("tensorboard", "wandb")
MAX_SCORED_EPISODES = 100_000  # for each task
_MAX_ITERATIONS = 10_000_000


@dataclass(kw_only=True)
class TrainSettings(ResumeSettings):
    """Of `vla-rl train`."""

    demos: Data | None = setting(None, "demonstrations, for algorithm.imitation or a replay", check=check_data)
    audit: str = setting("require", "of a reward's model, before training", choices=AUDIT_MODES)
    iterations: int | None = setting(
        50,
        "rounds of collecting and updating; null: until max_episodes",
        low=1,
        high=_MAX_ITERATIONS,
    )
    max_episodes: int | None = setting(None, "stop after so many training episodes", low=1, high=10**9)
    restarts: float = setting(0.0, "the share of starts that go on from a moment of an earlier episode", high=0.9)
    patience: int | None = setting(
        3, "stop if so many first iterations have nothing to learn from; null: never", low=1, high=_MAX_ITERATIONS
    )
    validate_every: int = setting(5, "iterations between validations", low=1, high=_MAX_ITERATIONS)
    validation_episodes: int = setting(
        32, "reserved placements for each task; they choose the best checkpoint", low=1, high=MAX_SCORED_EPISODES
    )
    episodes: int | None = setting(
        None,
        "official starts for each task, scored before and after; null: the protocol's number",
        low=1,
        high=MAX_SCORED_EPISODES,
    )
    seed: int = setting(0, "of placements, noise and minibatches", high=MAX_SEED)
    shard: bool = setting(False, "under torchrun: divide the trained weights among the ranks, with FSDP2")
    trackers: Sequence[str] = setting((), "where else to log metrics", choices=TRACKERS, kind="tracker")
