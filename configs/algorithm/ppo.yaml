_target_: vla_rl.algorithms.PPO
episodes: 64
gamma: 0.99
gae_lambda: 0.95
gae_alpha: null
normalise_advantages: true
value_clip: null
value_bins: null
critic_learning_rate: 1.0e-3
critic_warmup: 2
learning_rate: null  # null: 3e-4 for a new head alone or mini, 2e-5 with LoRA, 5e-6 for pretrained weights
epochs: 4
minibatch_size: 256
microbatch_size: null  # decisions in one pass, on one rank; null: all of a minibatch
clip_low: 0.2
clip_high: 0.2
dual_clip: 3.0
ratio: chunk
temperature: 1.0
length_normalised: false
max_kl: 0.1
max_grad_norm: 1.0
entropy_bonus: 0.0
imitation: 0.0
self_imitation: 0.0
cost_limit: null
multiplier_rate: 0.035
