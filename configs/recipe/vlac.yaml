# @package _global_
# VLAC (arXiv 2509.15937): PPO on pair scores and the done signal. It publishes no PPO settings.
defaults:
  - override /algorithm: ppo
  - override /reward: pairs

reward: {model: vlac, done_threshold: 0.9}
algorithm: {ratio: token}
