# @package _global_
# PPO over a whole suite, with its episodes going to the tasks that still fail.
defaults:
  - override /algorithm: ppo
  - override /reward: stage
  - override /curriculum: failures

algorithm: {episodes: 50, gamma: 0.98, gae_lambda: 0.8, critic_warmup: 1}
curriculum: {starts: null}
max_episodes: 600
validate_every: 4
validation_episodes: 5
episodes: 10
