"""The settings of `vla-rl critic`."""

from dataclasses import dataclass

from vla_rl._settings.data import Data, check_data
from vla_rl._settings.fields import MAX_SEED, Settings, setting


@dataclass(kw_only=True)
class CriticSettings(Settings):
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
