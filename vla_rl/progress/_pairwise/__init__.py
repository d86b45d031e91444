"""The pairwise progress model that `vla-rl progress fit` trains: its network, labels and training."""
