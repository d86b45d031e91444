_target_: vla_rl.rewards.StageReward
weight: 1.0
