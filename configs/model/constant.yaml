_target_: vla_rl.progress.Constant
