"""How the two models that come with the package are made: `policy=mini-libero` and `model=libero`."""

from pathlib import Path

from vla_rl._benchmarks._stages import STANDARD_SUITES, Result, stage

_TASKS = [f"{suite}/{index}" for suite in STANDARD_SUITES for index in range(10)]
_LEFT_OUT = _TASKS[1::4]
_FITTED = [task for task in _TASKS if task not in _LEFT_OUT]
_DEEP = ["policy.network=deep", "policy.width=320", "policy.horizon=5", "learning_rate=1.5e-3", "batch_size=96"]
_MAIN_CAMERA = ["env.cameras=[agentview]", "env.image_size=128"]


def mini_libero(out: Path, seed: int) -> Result:
    """Clone the expert on all 40 tasks, with DAgger, and score the 2,000 official episodes."""
    lessons = ["steps=38000", "teacher=scripted", "teacher_episodes=1920"]
    stage(out / "cloned", "sft", _demonstrations(out, seed), *_DEEP, *lessons, f"seed={seed}")
    return {"arms": stage(out / "scores", "eval", f"policy={out / 'cloned'}")["suites"]}


def libero_progress(out: Path, seed: int) -> Result:
    """Fit the progress model on all 40 tasks, and another on 30 of them, whose score on the rest is blind."""
    stage(out / "weak", "sft", _demonstrations(out, seed), *_DEEP, "steps=1000", f"seed={seed}")
    fitted = _videos(out / "fitted", _FITTED, out / "weak", seed)
    left_out = _videos(out / "left-out", _LEFT_OUT, out / "weak", seed)
    fit = ["labels=truth", "image_size=128", "held_out=0", f"seed={seed}"]
    stage(out / "of-30", "progress fit", f"data={fitted}", *fit)
    stage(out / "of-40", "progress fit", f"data={fitted},{left_out}", *fit)
    return {"arms": {}}


def _demonstrations(out: Path, seed: int) -> str:
    for name, suites in (("short", STANDARD_SUITES[:3]), ("long", STANDARD_SUITES[3:])):
        stage(out / name, "demos", f"env.tasks={','.join(suites)}", "episodes=16", f"seed={seed}")
    return f"data={out / 'short'},{out / 'long'}"


def _videos(out: Path, tasks: list[str], policy: Path, seed: int) -> str:
    """Film the expert's successes and mistakes, and a weak policy's rollouts."""
    common = [f"env.tasks={','.join(tasks)}", f"seed={seed + 1}"]
    stage(out / "expert", "demos", *common, *_MAIN_CAMERA, "episodes=6", "mistakes=8")
    rollouts = ["rollouts=true", "episodes=4", "temperature=0.5", "env.max_steps=160"]
    stage(out / "played", "demos", *common, f"policy={policy}", *rollouts)
    stage(out / "policy", "export", f"data={out / 'played'}", "redraw=[agentview]", "redraw_size=128")
    return f"{out / 'expert'},{out / 'policy'}"
