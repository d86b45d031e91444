_target_: vla_rl.rewards.SuccessReward
scale: 1.0
