# Clone demonstrations into a new policy.
#
#   vla-rl sft data=runs/demos out=runs/cloned

data: null         # a run of `vla-rl demos`, a LeRobot folder or hub id, or LIBERO HDF5
curation: null     # a run of `vla-rl progress curate`, or its curation.json
cameras: null      # null: the data's. [a, b] chooses; {agentview: a, wrist: b} also renames
image_size: null   # null: the data's, which must then be square
# For data that do not record their conventions; see docs/data.md.
actions: null      # libero, or the fields of an ActionSpec
orientation: null  # how the stored frames look: upright, mirrored, upside_down or rotated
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
