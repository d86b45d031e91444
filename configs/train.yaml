# Improve a policy by GRPO or PPO.
#
#   vla-rl train policy=runs/cloned 'env.shift={basket_1:[0.1,0]}' reward=stage out=runs/rl
#   vla-rl train resume=true out=runs/rl
#
# Groups: algorithm=grpo|ppo, reward=success|stage, recipe=quickstart|quickstart_ppo.

defaults:
  - env: libero
  - algorithm: grpo
  - reward: success
  - _self_
  - recipe: null

policy: null             # a checkpoint's folder, or a hub id
iterations: 50
validate_every: 5
validation_episodes: 32  # reserved placements for each task; they choose the best checkpoint
episodes: null           # official starts for each task, before and after; null: the protocol's number
seed: 0
device: auto
trackers: []             # tensorboard, wandb
resume: false
out: null                # null: a new folder under runs/
