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
algorithm: {_target_: vla_rl.algorithms.PPO, episodes: 3, gamma: 0.99, gae_lambda: 0.95,
  gae_alpha: null, normalise_advantages: true, value_clip: null, value_bins: null,
  critic_learning_rate: 0.001, critic_warmup: 0, learning_rate: null, epochs: 4, minibatch_size: 256,
  microbatch_size: null, clip_low: 0.2, clip_high: 0.2, dual_clip: 3.0, ratio: chunk,
  temperature: 1.0, length_normalised: false, max_kl: 0.1, max_grad_norm: 1.0, entropy_bonus: 0.0,
  imitation: 1, self_imitation: 0.0, cost_limit: null, multiplier_rate: 0.035}
reward: {_target_: vla_rl.rewards.MilestoneReward, weight: 1.0}
curriculum: {_target_: vla_rl.curriculum.Curriculum, rule: failures, temperature: 1.0,
  starts: 50, window: 20}
policy: cloned
demos: demos
audit: require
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
out: ppo
policy_settings: {}
