data: demos
curation: null
cameras: null
image_size: null
actions: null
orientation: null
policy: mini
steps: 60
batch_size: 64
microbatch_size: null
learning_rate: null
seed: 0
device: auto
trackers: []
out: cloned
policy_settings: {width: 16}
