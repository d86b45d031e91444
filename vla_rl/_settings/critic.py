"""The settings of `vla-rl critic`, and of its audit."""

from dataclasses import dataclass

from vla_rl._settings.data import Data, check_data
from vla_rl._settings.fields import MAX_SEED, setting
from vla_rl._settings.runs import ResumeSettings
from vla_rl._settings.steering import MAX_CANDIDATES


@dataclass(kw_only=True)
class CriticSettings(ResumeSettings):
    """How `train_critic` learns a Q function."""

    data: Data | None = setting(
        None, "one or more runs of `vla-rl demos`; rollouts=true records a policy's", check=check_data
    )
    method: str = setting("calql", "calql, deas or iql", choices=("calql", "iql", "deas"))
    steps: int = setting(4000, "optimiser steps", low=1, high=100_000_000)
    discount: float = setting(0.95, "for each chunk", high=0.999)
    inner_discount: float = setting(0.9, "for each step within a chunk", high=1)
    expectile: float = setting(0.7, "deas and iql: the expectile of Q that is a state's value", low=0.5, high=0.99)
    conservatism: float = setting(5.0, "calql: the weight of the penalty on chunks that the data do not hold")
    seed: int = setting(0, "of the weights, the batches and the held-out episodes", high=MAX_SEED)


@dataclass(kw_only=True)
class QAuditSettings(ResumeSettings):
    """Of `vla-rl critic audit`."""

    moments: int = setting(20, "for each task, each from another episode", low=1, high=10_000)
    candidates: int = setting(8, "chunks that are run from each moment", low=2, high=MAX_CANDIDATES)
    seed: int = setting(0, "of the moments and the candidates", high=MAX_SEED)
