"""How `model=libero` is made, and how it is scored on tasks that it has never seen."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np

from vla_rl._benchmarks._stages import DEEP_CLONE, STANDARD_SUITES, Result, stage
from vla_rl._output.video import VideoWriter
from vla_rl._support.console import progress
from vla_rl._support.files import atomic
from vla_rl._support.stats import tally
from vla_rl.data import read_episodes
from vla_rl.sim.tasks import resolve_tasks

_TASKS = [f"{suite}/{index}" for suite in STANDARD_SUITES for index in range(10)]
# Two quarters are left out. Designs were compared on `recipe=progress_benchmark`'s, and on new episodes of `[3::4]`.
_QUARTERS = {"tuning": _TASKS[1::4], "blind": _TASKS[2::4]}
_LEFT_OUT = _QUARTERS["tuning"] + _QUARTERS["blind"]
_PLAYS = {task: 200 if "goal" in task else 90 for task in _TASKS if task not in _LEFT_OUT}  # that scene has most places
_PLAYS |= {f"libero_90/{index}": 18 for index in range(90)}
_SECOND_PLAYS = 50  # of each task that was left out
_CHANCE_EDGES = (0.1, 0.5, 0.9)


def libero_progress(out: Path, seed: int) -> Result:
    """Fit a model with half of the standard tasks left out, and score it on those and on LIBERO-PRO's.

    The package's own is that model, once it has been taught the other half too.
    """
    from vla_rl.progress import fit_libero  # brings torch

    fit_libero(out / "model", out / "model-of-all", _PLAYS, dict.fromkeys(_LEFT_OUT, _SECOND_PLAYS), seed)
    videos = out / "videos"
    for quarter, tasks in _QUARTERS.items():
        _film(videos / quarter, tasks)
    _film_changes(videos)

    standard = [f"{quarter}/{player}" for quarter in _QUARTERS for player in ("expert", "policy")]
    runs = {name: _scored(out, "model", name) for name in [*standard, "pro-task", "pro-lan"]}
    runs |= {f"of-all/{name}": _scored(out, "model-of-all", name) for name in standard}
    figures = {name: {key: run[key] for key in ("truth_correlation", "auroc")} for name, run in runs.items()}
    for name in standard:
        saved = runs[f"{name}-saved"] = _scored(out, "model", f"{name}-saved", "orientation=mirrored")
        curves = np.concatenate([episode["progress"] for episode in saved["episodes"]])
        truth = np.concatenate([episode["truth"] for episode in runs[name]["episodes"]])  # plain videos have none
        correlation = {"value": float(np.corrcoef(curves, truth)[0, 1])}
        figures[f"{name}-saved"] = {"truth_correlation": correlation, "auroc": saved["auroc"]}
    arms = {
        f"{name}-{kind}": tally([_is_called_done(each) for each in run["episodes"] if each["outcome"] is outcome])
        for name, run in runs.items()
        for kind, outcome in (("successes", True), ("failures", False))
    }
    misled: Counter[str] = Counter()
    for name in standard:
        answers = _ask_wrongly(out / "model", videos / name)
        arms[f"{name}-wrong-instruction"] = tally([is_done for _, is_done in answers])
        misled.update(f"{name}: {question}" for question, is_done in answers if is_done)
    blind = runs["blind/expert"]["episodes"] + runs["blind/policy"]["episodes"]
    note = "Each line counts the episodes that the model called done."
    return {"arms": arms, "figures": figures, "calibration": _calibration(blind), "misled": misled, "note": note}


def _film(out: Path, tasks: list[str]) -> None:
    """The expert with its mistakes, another policy, and both as others would save them."""
    named = f"env.tasks={','.join(tasks)}"
    stage(out / "expert", "demos", "recipe=progress_benchmark", named)
    stage(out / "demos", "demos", named, "episodes=6", "seed=1000")
    stage(out / "cloned", "sft", f"data={out / 'demos'}", *DEEP_CLONE, "steps=600")
    rollouts = [f"policy={out / 'cloned'}", "rollouts=true", "episodes=10", "temperature=0.3", "seed=1000"]
    stage(out / "played", "demos", named, *rollouts, "env.max_steps=200")
    stage(out / "policy", "export", f"data={out / 'played'}", "redraw=[agentview]", "redraw_size=256")
    for name in ("expert", "policy"):
        if not (out / f"{name}-saved").exists():
            _save_as_others_do(out / name, out / f"{name}-saved")


def _film_changes(out: Path) -> None:
    """The expert on LIBERO-PRO's other goals, and under its other words."""
    for change in ("task", "lan"):
        suites = f"env.tasks={','.join(f'{suite}_{change}' for suite in STANDARD_SUITES)}"
        stage(out / f"pro-{change}", "demos", "recipe=progress_benchmark", suites, "episodes=1", "mistakes=1")


def _scored(out: Path, model: str, videos: str, *words: str) -> Result:
    bench = ["progress bench", "model=libero", "episodes=1000", "sampling=even"]
    named = [f"model.folder={out / model}", f"data={out / 'videos' / videos}"]
    (scores,) = stage(out / f"{model}-scores" / videos, *bench, *named, *words)["models"].values()
    return scores


def _save_as_others_do(data: Path, out: Path) -> None:
    """Mirrored, at 224 px, and compressed for watching."""
    with atomic(out) as scratch:
        scratch.mkdir()
        rows = [["video", "instruction", "success"]]
        for number, episode in enumerate(read_episodes(data)):
            writer = VideoWriter(scratch / f"{number:04}.mp4", 10, 224, 224, exact=False)
            writer.write(episode.frames("agentview", np.arange(episode.length), 224)[:, :, ::-1].copy())
            writer.close()
            rows.append([f"{number:04}.mp4", episode.instruction, str(episode.success)])
        with (scratch / "episodes.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def _ask_wrongly(folder: Path, data: Path) -> list[tuple[str, bool]]:
    """Ask of each success with each other instruction of its suite. Return both instructions, and if it is "done"."""
    from vla_rl.progress import ClipReader, LiberoProgress, even_frames

    model = LiberoProgress(str(folder))
    reader = ClipReader(data)
    suites = {task.instruction: str(task.suite) for task in resolve_tasks(_TASKS)}
    successes = [recording for recording in reader.recordings if recording.success]
    answers = []
    with progress("Asking with wrong instructions", len(successes)) as advance:
        for recording in successes:
            frames = even_frames(recording.length, model.max_frames)
            clip = reader.read_cameras(recording, model.cameras, frames, model.image_size)
            for other, suite in suites.items():
                if suite == suites[recording.instruction] and other != recording.instruction:
                    chance = model.success(clip, other, model.progress(clip, other))
                    answers.append((f"{recording.instruction} / {other}", chance > 0.5))
            advance()
    return answers


def _is_called_done(episode: Result) -> bool:
    """An episode whose instruction the model refuses is not."""
    return (episode["success"] or 0) > 0.5


def _calibration(episodes: list[Result]) -> list[Result]:
    """Return, for each range of the model's chance of success, its mean and how many episodes did succeed."""
    chances = np.array([episode["success"] or 0 for episode in episodes])
    outcomes = np.array([episode["outcome"] for episode in episodes])
    ranges = np.digitize(chances, _CHANCE_EDGES)
    return [{"chance": chances[ranges == each].mean(), **tally(outcomes[ranges == each])} for each in np.unique(ranges)]
