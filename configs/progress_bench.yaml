# Compare progress models on the same frames, under OpenGVL's protocol.
#
#   vla-rl progress bench data=videos/ model=runs/critic,srpo,counter,gvl:HuggingFaceTB/SmolVLM-256M-Instruct

data: null
model: null        # one or more, each as for `progress score`; model.KEY= sets the key of every one that has it
episodes: 50       # the first so many
frames: 15         # in each, besides the first
sampling: random   # or even
price: null        # [prompt, completion], for a million tokens
instruction: null
cameras: null      # null: the main one alone
examples: null
seed: 42
out: null          # null: a new folder under runs/
