_target_: vla_rl.rewards.ShapedReward
model: null     # as for `progress score`; truth is the simulator's own
examples: null  # successful episodes, for a model that takes some
weight: 1.0
