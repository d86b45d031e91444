"""Hydra configs: one file a command, with groups and named recipes."""
