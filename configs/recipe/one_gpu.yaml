# @package _global_
# GRPO with LoRA on one GPU, for any published policy. It has not been run on one.
defaults:
  - override /algorithm: grpo
  - override /reward: success

policy_settings: {lora: 32, checkpointing: true}
env: {num_envs: 32, overlap: true}
algorithm: {groups: 16, ratio: token, epochs: 1, minibatch_size: 128, microbatch_size: 8}
iterations: 200
validate_every: 10
validation_episodes: 10
