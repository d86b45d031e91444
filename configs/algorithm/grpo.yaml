_target_: vla_rl.algorithms.GRPO
groups: 8
group_size: 8
sampling_rounds: 3
mixed_groups_only: false
reward_to_go: false
learning_rate: null  # null: 3e-4 for a new head alone or mini, 2e-5 with LoRA, 5e-6 for pretrained weights
epochs: 4
minibatch_size: 256
microbatch_size: null  # decisions in one pass, on one rank; null: all of a minibatch
clip_low: 0.2
clip_high: 0.28
dual_clip: 3.0
ratio: chunk
temperature: 1.0
length_normalised: true
max_kl: 0.1
max_grad_norm: 1.0
entropy_bonus: 0.0
imitation: 0.0
self_imitation: 0.0
cost_limit: null
multiplier_rate: 0.035
