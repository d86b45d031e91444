"""Other simulators as gymnasium vector environments, for `GymEnv`.

Each module has `make(task, rows, views, size, settings)`: `views` are the keys of the frames that are wanted, and
`size` their side. The result's metadata may give `render_fps`, `max_steps`, and `actions`, a name for the action space.
"""
