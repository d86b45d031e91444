"""How `model=libero` is made, and how it is scored on tasks that it has never seen."""

import csv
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
_LEFT_OUT = _TASKS[1::4]  # those of `recipe=progress_benchmark`. Designs were compared on new episodes of `[3::4]`
_PLAYS = {task: 60 for task in _TASKS if task not in _LEFT_OUT} | {f"libero_90/{index}": 12 for index in range(90)}
_CHANCE_EDGES = (0.1, 0.5, 0.9)


def libero_progress(out: Path, seed: int) -> Result:
    """Fit a model with a quarter of the standard tasks left out, and score it on those and on LIBERO-PRO's.

    The package's own is that model, once it has been taught the last quarter too.
    """
    from vla_rl.progress import fit_libero  # brings torch

    fit_libero(out / "model", out / "model-of-all", _PLAYS, dict.fromkeys(_LEFT_OUT, 60), seed)
    videos = out / "videos"
    _film(videos)
    bench = ["progress bench", "model=libero", "episodes=1000", "sampling=even"]

    def scored(name: str, *words: str, model: str = "model") -> Result:
        named = [f"model.folder={out / model}", f"data={videos / name}"]
        (scores,) = stage(out / f"{model}-scores" / name, *bench, *named, *words)["models"].values()
        return scores

    runs = {name: scored(name) for name in ("expert", "policy", "pro-task", "pro-lan")}
    runs |= {f"of-all-{name}": scored(name, model="model-of-all") for name in ("expert", "policy")}
    blind = runs["expert"]["episodes"] + runs["policy"]["episodes"]
    figures = {name: {key: run[key] for key in ("truth_correlation", "auroc")} for name, run in runs.items()}
    for name in ("expert", "policy"):
        saved = runs[f"{name}-saved"] = scored(f"{name}-saved", "orientation=mirrored")
        curves = np.concatenate([episode["progress"] for episode in saved["episodes"]])
        truth = np.concatenate([episode["truth"] for episode in runs[name]["episodes"]])  # plain videos have none
        correlation = {"value": float(np.corrcoef(curves, truth)[0, 1])}
        figures[f"{name}-saved"] = {"truth_correlation": correlation, "auroc": saved["auroc"]}
    arms = {
        f"{name}-{kind}": tally([_is_called_done(each) for each in run["episodes"] if each["outcome"] is outcome])
        for name, run in runs.items()
        for kind, outcome in (("successes", True), ("failures", False))
    }
    arms["wrong-instruction"] = tally(_misled(out / "model", videos / "expert"))
    note = "Each line counts the episodes that the model called done."
    return {"arms": arms, "figures": figures, "calibration": _calibration(blind), "note": note}


def _film(out: Path) -> None:
    """The expert with its mistakes, another policy, both as others would save them, and other goals and words."""
    stage(out / "expert", "demos", "recipe=progress_benchmark")
    tasks = f"env.tasks={','.join(_LEFT_OUT)}"
    stage(out / "demos", "demos", tasks, "episodes=6", "seed=1000")
    stage(out / "cloned", "sft", f"data={out / 'demos'}", *DEEP_CLONE, "steps=600")
    rollouts = [f"policy={out / 'cloned'}", "rollouts=true", "episodes=10", "temperature=0.3", "seed=1000"]
    stage(out / "played", "demos", tasks, *rollouts, "env.max_steps=200")
    stage(out / "policy", "export", f"data={out / 'played'}", "redraw=[agentview]", "redraw_size=256")
    for name in ("expert", "policy"):
        if not (out / f"{name}-saved").exists():
            _save_as_others_do(out / name, out / f"{name}-saved")
    for change in ("task", "lan"):
        suites = f"env.tasks={','.join(f'{suite}_{change}' for suite in STANDARD_SUITES)}"
        stage(out / f"pro-{change}", "demos", "recipe=progress_benchmark", suites, "episodes=1", "mistakes=1")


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


def _misled(folder: Path, data: Path) -> list[bool]:
    """Return whether each success is called done under each other instruction of its suite: the most alike."""
    from vla_rl.progress import ClipReader, LiberoProgress, even_frames

    model = LiberoProgress(str(folder))
    reader = ClipReader(data)
    suites = {task.instruction: str(task.suite) for task in resolve_tasks(_TASKS)}
    successes = [recording for recording in reader.recordings if recording.success]
    called_done = []
    with progress("Asking with wrong instructions", len(successes)) as advance:
        for recording in successes:
            frames = even_frames(recording.length, model.max_frames)
            clip = reader.read_cameras(recording, model.cameras, frames, model.image_size)
            for other, suite in suites.items():
                if suite == suites[recording.instruction] and other != recording.instruction:
                    called_done.append(model.success(clip, other, model.progress(clip, other)) > 0.5)
            advance()
    return called_done


def _is_called_done(episode: Result) -> bool:
    """An episode whose instruction the model refuses is not."""
    return (episode["success"] or 0) > 0.5


def _calibration(episodes: list[Result]) -> list[Result]:
    """Return, for each range of the model's chance of success, its mean and how many episodes did succeed."""
    chances = np.array([episode["success"] or 0 for episode in episodes])
    outcomes = np.array([episode["outcome"] for episode in episodes])
    ranges = np.digitize(chances, _CHANCE_EDGES)
    return [{"chance": chances[ranges == each].mean(), **tally(outcomes[ranges == each])} for each in np.unique(ranges)]
