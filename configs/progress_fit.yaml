# Train a pairwise progress critic, on one demonstration or thousands.
#
#   vla-rl progress fit data=demo.mp4 instruction='clean the table' out=runs/critic

data: null                    # as for `progress score`; episodes that are labelled as failures help
instruction: null             # null: the data's own
cameras: null                 # null: the first episode's, up to three
labels: keyframes             # equal shares between keyframes, where the data gives any; or time
encoder: microsoft/resnet-18  # any Hugging Face image encoder; it stays frozen
vlm: null                     # a VLM to adapt with LoRA, in place of the encoder
image_size: null              # null: the data's, up to 112, or 256 for a VLM
steps: null                   # null: about six for each episode, and at least 600
seed: 0
device: auto
out: null                     # null: a new folder under runs/
