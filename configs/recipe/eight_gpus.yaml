# @package _global_
# Full training under torchrun, sharded by FSDP2, at SimpleVLA-RL's batch size. It has not been run on GPUs.
defaults:
  - override /algorithm: grpo
  - override /reward: success

shard: true
policy_settings: {checkpointing: true}
env: {num_envs: 32, overlap: true}
algorithm: {groups: 64, ratio: token, epochs: 1, minibatch_size: 1024, microbatch_size: 8}
iterations: 200
validate_every: 10
validation_episodes: 16
