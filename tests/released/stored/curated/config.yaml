data: demos
model: {_target_: vla_rl.progress.PairwiseCritic.load, source: fitted, device: auto}
keep: null
sharpness: 5.0
instruction: null
cameras: null
examples: null
frames: 8
videos: 50
seed: 0
out: curated
