"""LIBERO, batched, and adapters for other simulators.

The stable API is `env.LiberoEnv`, `gym.GymEnv`, `tasks` and `expert`. The modules `replay`, `runtime` and `probes`
serve the other packages of vla-rl. Nothing is imported here, so that `tasks` loads without MuJoCo or Numba.

| Private part | Job |
|---|---|
| `_scenes/` | From a task to its cached model, and from a start's id to where everything stands |
| `_engine.py` | What `LiberoEnv` asks of an engine |
| `_cpu/`, `_official/` | One row on the fast engine, or on LIBERO itself. `_row_engine.py` makes a batch of either |
| `_warp/` | The whole batch on a GPU |
| `_goals.py` | Success, progress and safety cost |
| `_render/` | Frames, on the CPU or through OpenGL |
| `_expert/` | The scripted expert's skills |
| `_adapters/` | Other simulators, as gymnasium vector environments |
"""
