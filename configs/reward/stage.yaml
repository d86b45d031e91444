# Milestones on the simulator's own progress.
_target_: vla_rl.rewards.MilestoneReward
weight: 1.0
