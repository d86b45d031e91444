# @package _global_
# For `deploy`: small, frequent updates, since every episode takes real time.
defaults:
  - override /algorithm: ppo
  - override /reward: milestones

reward: {milestones: 2, weight: 0.5}
algorithm: {episodes: 16, minibatch_size: 128, temperature: 0.7, gamma: 0.97, gae_lambda: 0.8, critic_warmup: 0, imitation: 1.0}
