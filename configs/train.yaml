# Improve a policy by GRPO or PPO.
#
#   vla-rl train policy=runs/cloned 'env.shift={basket_1:[0.1,0]}' reward=stage out=runs/rl
#   vla-rl train policy=runs/cloned reward=milestones reward.model=runs/critic
#   vla-rl train resume=true out=runs/rl
#
# recipe=NAME sets several keys at once: quickstart, quickstart_ppo, quickstart_flow; one_gpu, eight_gpus; and the
# papers' vla_rl, simplevla_rl, srpo, vlac, robo_dopamine, safevla.

defaults:
  - env: libero
  - algorithm: grpo
  - reward: success
  - curriculum: null
  - _self_
  - recipe: null

policy: null             # a checkpoint's folder, or a hub id; policy.KEY= sets its settings (docs/policies.md)
demos: null              # demonstrations for algorithm.imitation
audit: require           # of a reward's model, before training; or warn, skip
iterations: 50
patience: 3              # stop if this many first iterations have nothing to learn from; null: never
validate_every: 5
validation_episodes: 32  # reserved placements for each task; they choose the best checkpoint
episodes: null           # official starts for each task, before and after; null: the protocol's number
seed: 0
device: auto
shard: false             # under torchrun: divide the trained weights among the ranks, with FSDP2
trackers: []             # tensorboard, wandb
resume: false
out: null                # null: a new folder under runs/
