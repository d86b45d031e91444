# Write a trained policy back in the layout of the published checkpoint that it began as, with LoRA merged.
#
#   vla-rl export policy=runs/rl out=runs/exported

policy: null  # the folder that `vla-rl train` or `vla-rl sft` wrote
out: null     # null: a new folder under runs/
