# @package _global_
# The quickstart's task for a mini with policy.head=flow_sde, with the basket moved 8 cm.
defaults:
  - override /algorithm: ppo
  - override /reward: stage

env: {shift: {basket_1: [0.08, 0.0]}, max_steps: 136}
algorithm:
  episodes: 16
  minibatch_size: 128
  learning_rate: 6.0e-5
  temperature: 1.5
  gamma: 0.8
  gae_lambda: 0.8
  critic_warmup: 0
  value_features: false
iterations: 16
validate_every: 4
validation_episodes: 8
