# @package _global_
# VLA-RL (arXiv 2505.18719). Give reward.model=.
defaults:
  - override /algorithm: ppo
  - override /reward: milestones
  - override /curriculum: failures

algorithm:
  gamma: 0.99
  gae_lambda: 0.95
  normalise_advantages: false
  value_clip: 0.2
  critic_learning_rate: 5.0e-5
  critic_warmup: 5
  learning_rate: 5.0e-6
  epochs: 1
  ratio: action
  temperature: 1.5
  dual_clip: null
  max_kl: null
