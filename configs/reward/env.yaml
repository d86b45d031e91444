# The environment's own reward: for simulators that have a dense one.
_target_: vla_rl.rewards.EnvReward
scale: 1.0
