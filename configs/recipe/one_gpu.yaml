# @package _global_
# GRPO on one GPU, for any published policy: LoRA for a 7B model, the whole action expert for a flow model.
defaults:
  - override /algorithm: grpo
  - override /reward: success

policy_settings:
  openvla: {lora: 32, checkpointing: true}
  vlm: {lora: 32, checkpointing: true}
  # A decision costs a whole denoising loop, however few of its actions run. SmolVLA's LIBERO checkpoint would run one.
  lerobot: {horizon: 10}
env: {num_envs: 128, overlap: true}  # all of an iteration's episodes at once
# 4 to 8 optimiser steps an iteration on chunks of 8 actions. SimpleVLA-RL and RLinf take 4.
algorithm: {groups: 16, ratio: token, epochs: 1, minibatch_size: 1024}
iterations: 200
validate_every: 10
validation_episodes: 10
