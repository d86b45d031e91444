# @package _global_
# Robo-Dopamine (arXiv 2512.23703): invariant shaping on fused progress. Give reward.examples=.
# The released weights need their own prompt: give reward.model.template=inference.py (docs/vlm.md).
defaults:
  - override /algorithm: ppo
  - override /reward: shaping

reward: {model: dopamine}
