"""Off-policy RL on edits of a frozen policy."""

from vla_rl.algorithms._off_policy.algorithm import OffPolicy as OffPolicy
