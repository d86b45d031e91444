_target_: vla_rl.rewards.MilestoneReward
model: null     # as for `progress score`; truth is the simulator's own
examples: null  # successful episodes, for a model that takes some
weight: 1.0
milestones: null  # evenly spaced; null pays every new best
gated: false    # pay for progress only in episodes that succeed
