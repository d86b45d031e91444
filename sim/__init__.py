"""LIBERO, batched. Make the environment with `gymnasium.make_vec("vla_rl/Libero-v0", ...)`.

Modules whose names start with an underscore are private.
"""
