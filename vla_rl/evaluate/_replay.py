"""`vla-rl replay`: film one episode of a stored evaluation again, without its policy."""

from contextlib import closing
from pathlib import Path
from typing import Any

from vla_rl._adapters.env import adapt_env
from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._settings.evaluate import ReplaySettings
from vla_rl._settings.fields import PathLike, checked
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic
from vla_rl.evaluate._films import caption, play_again, side_by_side
from vla_rl.evaluate._stored import read_actions, read_result
from vla_rl.sim.env import LiberoEnv


@checked(ReplaySettings)
def replay(
    result: PathLike,
    out: PathLike,
    *,
    task: str | None = ReplaySettings.task,
    episode: int | None = ReplaySettings.episode,
    image_size: int = ReplaySettings.image_size,
) -> dict[str, Any]:
    """Run the stored actions of one episode in LIBERO, write `out`/episode.mp4 and a report, and return the result."""
    from vla_rl._output.media import encode_film

    out = Path(out)
    check_unused(out, CONFIG)
    folder, stored = read_result(result)
    protocol = stored["protocol"]
    if not protocol["protocol"]:
        raise UserError(f"{result} is from {protocol['engine']}, and only LIBERO's episodes can be replayed.")
    task, episode = _choose(stored["tasks"], task, episode)
    first_of_task = list(stored["tasks"]).index(task) * protocol["episodes_per_task"]
    spec, actions = read_actions(folder)[first_of_task + episode]
    if not len(actions):
        raise UserError(f"Episode {episode} of {task} diverged before its first step. Choose another.")

    scene = {key: protocol[key] for key in ("tasks", "shift", "perturb")}
    with closing(adapt_env(LiberoEnv(**scene, image_size=image_size, max_steps=len(actions)))) as env:
        played = play_again(env, spec, actions)
    summary = caption(played, episode)
    as_stored = played.success == bool(stored["tasks"][task]["outcomes"][episode])
    if not as_stored:
        summary += (
            f". It ended otherwise when it was scored, on engine={protocol['engine']} in the {protocol['tier']} tier; "
            f"this is engine=cpu in the {env.simulator['tier']} tier"
        )
    say(f"{summary}.")

    frames = side_by_side(played)
    fps = round(env.action_spec.rate_hz)
    with atomic(out / "episode.mp4") as scratch:
        scratch.write_bytes(encode_film(frames, fps))
    report = Report("Replay")
    report.video(frames, fps, summary)
    report.clip(frames, {"progress": played.progress}, "The simulator's own progress")
    report.write(out)
    found = {"task": task, "episode": episode, "success": played.success, "as_stored": as_stored}
    return write_result(out, "replay", found | {"steps": int(played.steps.sum()), "stage": played.stage})


def _choose(tasks: dict[str, Any], task: str | None, episode: int | None) -> tuple[str, int]:
    """What is left open goes to the first failure, or else to the first episode."""
    if task is None:
        failing = [name for name, score in tasks.items() if not all(score["outcomes"])]
        task = next(iter(tasks if episode is not None else failing or tasks))
    if task not in tasks:
        raise UserError(f"That result has no task {task}. It has {', '.join(tasks)}.")
    outcomes = tasks[task]["outcomes"]
    if episode is None:
        return task, 0 if all(outcomes) else outcomes.index(0)
    if episode >= len(outcomes):
        raise UserError(f"{task} has episodes 0 to {len(outcomes) - 1}, not {episode}.")
    return task, episode
