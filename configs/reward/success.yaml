_target_: vla_rl.rewards.SuccessReward
