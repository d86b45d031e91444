"""Off-policy RL on edits of a frozen policy."""

from vla_rl.algorithms._off_policy.algorithm import OffPolicy as OffPolicy
from vla_rl.algorithms._off_policy.cqn import CQN as CQN
from vla_rl.algorithms._off_policy.modem import MoDem as MoDem
from vla_rl.algorithms._off_policy.varl import VARL as VARL
from vla_rl.algorithms._off_policy.vptr import VPTR as VPTR
