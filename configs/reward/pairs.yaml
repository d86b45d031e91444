_target_: vla_rl.rewards.PairReward
model: null     # as for `progress score`; truth is the simulator's own
examples: null  # successful episodes, for a model that takes some
weight: 1.0
done_threshold: 0.9
gated: false    # pay for progress only in episodes that the model calls done
