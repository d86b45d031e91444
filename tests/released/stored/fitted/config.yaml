{data: demos, instruction: null, cameras: null, labels: keyframes, encoder: microsoft/resnet-18,
  vlm: null, image_size: null, steps: 10, seed: 0, device: auto, out: fitted}
