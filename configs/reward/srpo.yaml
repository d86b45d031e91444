_target_: vla_rl.rewards.SelfReferencedReward
model: srpo  # srpo:ENCODER, or any progress model
weight: 0.6  # the most that a failure earns
