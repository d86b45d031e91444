# Clone demonstrations into a new policy.
#
#   vla-rl sft data=runs/demos out=runs/cloned

data: null
policy: mini
mini:
  head: residual  # or gaussian, token
  horizon: 8      # actions in a chunk
  width: 256
  text_encoder: sentence-transformers/all-MiniLM-L6-v2  # a hub id or a folder
steps: 3000
batch_size: 64
learning_rate: 1.0e-3
seed: 0
device: auto
trackers: []      # tensorboard, wandb
out: null         # null: a new folder under runs/
