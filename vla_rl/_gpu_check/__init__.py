"""`scripts/gpu-check`: does training work on this machine's GPU, and how fast? docs/gpu.md describes each check."""
