_target_: vla_rl.progress.LatentDistance
encoder: facebook/dinov2-small  # any image or video encoder; SRPO's is facebook/vjepa2-vitg-fpc64-384
image_size: null  # null: the encoder's own
shots: 4  # successful episodes to compare with
device: auto
