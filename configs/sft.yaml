# Clone demonstrations into a policy.
#
#   vla-rl sft data=runs/demos out=runs/cloned
#   vla-rl sft data=runs/demos policy=HuggingFaceTB/SmolVLM-256M-Instruct policy.freeze_backbone=true

data: null         # a run of `vla-rl demos`, a LeRobot folder or hub id, or LIBERO HDF5
curation: null     # a run of `vla-rl progress curate`, or its curation.json
cameras: null      # null: the data's. [a, b] chooses; {agentview: a, wrist: b} also renames
image_size: null   # null: the data's, which must then be square
# For data that do not record their conventions; see docs/data.md.
actions: null      # libero, or the fields of an ActionSpec
orientation: null  # how the stored frames look: upright, mirrored, upside_down or rotated
policy: mini       # or the folder or hub id of a VLM, which gets a new head, or of a policy to go on training
# policy.KEY= sets its settings (docs/policies.md). For mini and a VLM:
#   policy.head=residual   or gaussian, token, flow_sde, flow_noise
#   policy.horizon=8       actions in a chunk
#   policy.width=256
steps: 3000
batch_size: 64
microbatch_size: null  # frames in one pass; null: all of a batch
learning_rate: null    # null: 1e-3 for new weights, 2e-4 with LoRA, 2e-5 for pretrained ones
seed: 0
device: auto
trackers: []      # tensorboard, wandb
out: null         # null: a new folder under runs/
