# Say whether a progress model is fit to train on, from episodes whose truth is known.
#
#   vla-rl progress audit model=runs/critic
#   vla-rl progress audit model=counter data=videos/

model: null        # as for `progress score`
env:
  tasks: null      # to simulate; null: none if there is data, or else the model's own, or libero_object/0
  shift: null
  perturb: null
data: null         # recorded episodes, of which reversed, frozen, looping and mislabelled copies are made too
episodes: 3        # for each task and kind of episode; of the data, up to ten times as many
frames: null       # in every clip; null: the model's number, up to 24
instruction: null  # of the data
cameras: null      # of the data
examples: null
seed: 0
out: null          # null: a new folder under runs/
