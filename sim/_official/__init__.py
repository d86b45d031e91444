"""LIBERO itself. It changes global state, so it only ever runs in a `Worker`'s process."""
