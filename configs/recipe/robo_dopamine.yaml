# @package _global_
# Robo-Dopamine (arXiv 2512.23703): invariant shaping on fused progress. Give reward.examples=.
defaults:
  - override /algorithm: ppo
  - override /reward: shaping

reward: {model: dopamine}
