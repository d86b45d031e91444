"""`vla-rl tasks`: list suites and tasks, and draw them."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic

_MAX_PICTURES = 100


def list_tasks(names: Sequence[str] | None, out: Path | None) -> None:
    """Print the tasks of these names, or else the suites. With `out`, also write a picture of each task's start."""
    from vla_rl.sim.tasks import resolve_tasks, suite_names

    if not names:
        if out:
            raise UserError("Name the tasks to draw, as in env.tasks=libero_goal/3.")
        print("\n".join(suite_names()))
        say("`vla-rl tasks env.tasks=SUITE` lists a suite. With out=FOLDER, it draws each task.")
        return
    tasks = resolve_tasks(names)
    width = max(len(task.name) for task in tasks)
    print("\n".join(f"{task.name:{width}}  {task.instruction}" for task in tasks))
    if not out:
        return
    if len(tasks) > _MAX_PICTURES:
        raise UserError(f"At most {_MAX_PICTURES} tasks are drawn at once, not {len(tasks)}. Name fewer.")
    import imageio.v3 as iio
    import numpy as np

    from vla_rl.sim.env import LiberoEnv

    report = Report("Tasks")
    listed = {}
    with closing(LiberoEnv(1, [task.name for task in tasks])) as env:
        for index, task in enumerate(tasks):
            obs, _ = env.reset(options={"task": index, "start" if task.start_count else "placement": 0})
            picture = out / f"task-{index}.png"
            with atomic(picture) as scratch:
                iio.imwrite(scratch, np.hstack([obs[camera][0] for camera in env.cameras]), extension=".png")
            report.image(picture, f"{task.name}: {task.instruction}")
            listed[task.name] = {"instruction": task.instruction, "starts": task.start_count, "picture": picture.name}
    report.write(out)
    write_result(out, "tasks", {"tasks": listed})
