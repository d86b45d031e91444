# Rank a data set's episodes, and write the filter and step weights that `sft` takes.
#
#   vla-rl progress curate data=runs/demos model=runs/critic out=runs/curated
#   vla-rl sft data=runs/demos curation=runs/curated

data: null
model: null        # as for `progress score`
keep: null         # the best share of each task's episodes; null: those whose VOC and success score reach 0.5
sharpness: 5.0     # a step weighs exp(sharpness * the gain in progress around it); 0 weighs all alike
instruction: null
cameras: null
examples: null
frames: null
videos: 50
seed: 0
out: null          # null: a new folder under runs/
