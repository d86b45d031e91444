"""What the progress models that ask a VLM share: prompts, the two ways to reach a VLM, and the cache of answers."""
