# @package _global_
# Full training under torchrun, sharded by FSDP2, at SimpleVLA-RL's batch size. It has not been run on several GPUs.
defaults:
  - override /algorithm: grpo
  - override /reward: success

shard: true
policy_settings:
  openvla: {checkpointing: true}
  vlm: {checkpointing: true}
  lerobot: {horizon: 10}
env: {num_envs: 64, overlap: true}  # all of a rank's episodes at once
# 4 to 8 optimiser steps an iteration on chunks of 8 actions. SimpleVLA-RL and RLinf take 4.
algorithm: {groups: 64, ratio: token, epochs: 1, minibatch_size: 4096}
iterations: 200
validate_every: 10
validation_episodes: 16
