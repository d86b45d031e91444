# @package _global_
# The quickstart's setting, with PPO.
defaults:
  - override /algorithm: ppo
  - override /reward: stage

env: {shift: {basket_1: [0.1, 0.0]}}
algorithm: {episodes: 48, temperature: 0.7, gamma: 0.97, gae_lambda: 0.8, critic_warmup: 1, value_features: false}
iterations: 16
validate_every: 4
validation_episodes: 24
