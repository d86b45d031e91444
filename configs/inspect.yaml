# Say what a checkpoint is, whether its tensors fit, its conventions, and the memory that training it needs.
#
#   vla-rl inspect policy=openvla/openvla-7b-finetuned-libero-spatial
#
# It reads no weights, and needs only the config and the index of a published checkpoint.

policy: null  # a checkpoint's folder, or a hub id; policy.KEY= sets its settings (docs/policies.md)
gpus: 8       # for the estimate of sharded training
out: null     # a folder for result.json, if one is wanted
