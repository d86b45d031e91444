env:
  _target_: vla_rl.sim.env.LiberoEnv
  tasks: [libero_object/0]
  engine: cpu
  renderer: cpu
  protocol: openvla
  max_steps: 16
  shift: null
  perturb: []
  cameras: [wrist]
  image_size: 16
  num_envs: 2
  threads: null
  overlap: false
  max_contacts: null
algorithm: {_target_: vla_rl.algorithms.GRPO, groups: 2, group_size: 2, sampling_rounds: 3,
  mixed_groups_only: false, reward_to_go: false, learning_rate: null, epochs: 4, minibatch_size: 256,
  microbatch_size: null, clip_low: 0.2, clip_high: 0.28, dual_clip: 3.0, ratio: chunk,
  temperature: 1.0, length_normalised: true, max_kl: 0.1, max_grad_norm: 1.0, entropy_bonus: 0.0,
  imitation: 0.0, self_imitation: 0.0, cost_limit: null, multiplier_rate: 0.035}
reward:
  _target_: vla_rl.rewards.MilestoneReward
  model: {_target_: released_watcher.Watcher, scale: 20}
  examples: null
  weight: 1.0
  milestones: null
  gated: false
policy: cloned
demos: null
audit: skip
iterations: 1
patience: 3
validate_every: 5
validation_episodes: 1
episodes: 1
seed: 0
device: auto
shard: false
trackers: []
resume: false
out: watched
policy_settings: {}
