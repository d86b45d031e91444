"""How the two models that come with the package are made: `policy=mini-libero` and `model=libero`."""

import csv
from pathlib import Path

import numpy as np

from vla_rl._benchmarks._stages import DEEP_CLONE, STANDARD_SUITES, Result, stage
from vla_rl._output.video import VideoWriter
from vla_rl._support.files import atomic
from vla_rl._support.stats import tally
from vla_rl.data import read_episodes

_TASKS = [f"{suite}/{index}" for suite in STANDARD_SUITES for index in range(10)]
_LEFT_OUT = _TASKS[1::4]
_FITTED = {
    "design": _TASKS[0::2],
    "tuning": _TASKS[3::4],
}  # designs were fitted on the first, and compared on the second
_MAIN_CAMERA = ["env.cameras=[agentview]", "env.image_size=128"]


def mini_libero(out: Path, seed: int) -> Result:
    """Clone the expert on all 40 tasks, with DAgger. PPO follows, and reserved placements choose its best weights."""
    lessons = ["steps=36000", "teacher=scripted", "teacher_episodes=1760"]
    stage(out / "cloned", "sft", _demonstrations(out, seed), *DEEP_CLONE, *lessons, f"seed={seed}")
    cloned = f"policy={out / 'cloned'}"
    stage(
        out / "improved", "train", "recipe=suite", cloned, "algorithm.learning_rate=5e-5", "episodes=1", f"seed={seed}"
    )
    return {"arms": {"cloned": stage(out / "cloned-scores", "eval", cloned), **_scores(out, out / "improved")}}


def _scores(out: Path, checkpoint: Path) -> Result:
    """As published, with other words, and elsewhere."""
    from vla_rl._benchmarks._misled import score_misled  # brings torch

    policy = f"policy={checkpoint}"
    official = stage(out / "scores", "eval", policy)
    arms = official["suites"] | {"all": official, "wrong-instruction": score_misled(checkpoint, out / "misled")}
    others = {
        "paraphrases": ["env.perturb=[instruction]", "episodes=5"],
        "lerobot-protocol": ["env.protocol=lerobot"],
    }
    for change in ("lan", "object", "swap", "task"):
        others[f"pro-{change}"] = [
            f"env.tasks={','.join(f'{suite}_{change}' for suite in STANDARD_SUITES)}",
            "episodes=1",
        ]
    others["official-simulator"] = ["env.engine=official", "episodes=5"]  # last, since it is by far the slowest
    return arms | {name: stage(out / name, "eval", policy, *words) for name, words in others.items()}


def libero_progress(out: Path, seed: int) -> Result:
    """Fit the progress model on all 40 tasks, and another on 30 of them, whose score on the rest is blind."""
    fitted = ",".join(_videos(out / name, tasks, seed) for name, tasks in _FITTED.items())
    left_out = _videos(out / "left-out", _LEFT_OUT, seed)
    fit = ["labels=truth", "image_size=128", "held_out=0", f"seed={seed}"]
    stage(out / "of-30", "progress fit", f"data={fitted}", *fit)
    stage(out / "of-40", "progress fit", f"data={fitted},{left_out}", *fit)
    return _blind_scores(out / "blind", out / "of-30")


def _blind_scores(out: Path, model: Path) -> Result:
    """On the tasks that were left out: the expert's episodes, another policy's, and both as others would save them."""
    stage(out / "expert", "demos", "recipe=progress_benchmark")
    tasks = f"env.tasks={','.join(_LEFT_OUT)}"
    stage(out / "demos", "demos", tasks, "episodes=6", "seed=1000")
    stage(out / "cloned", "sft", f"data={out / 'demos'}", *DEEP_CLONE, "steps=600")
    rollouts = [f"policy={out / 'cloned'}", "rollouts=true", "episodes=4", "temperature=0.3", "seed=1000"]
    stage(out / "played", "demos", tasks, *rollouts, "env.max_steps=200")
    stage(out / "policy", "export", f"data={out / 'played'}", "redraw=[agentview]", "redraw_size=256")
    arms = {}
    figures = {}
    for name in ("expert", "policy"):
        if not (out / f"{name}-saved").exists():
            _save_as_others_do(out / name, out / f"{name}-saved")
        bench = ["progress bench", f"model={model}", "episodes=1000", "sampling=even"]
        (clean,) = stage(out / f"{name}-scores", *bench, f"data={out / name}")["models"].values()
        turned = [f"data={out / f'{name}-saved'}", "orientation=mirrored"]
        (saved,) = stage(out / f"{name}-saved-scores", *bench, *turned)["models"].values()
        truth = np.concatenate([episode["truth"] for episode in clean["episodes"]])
        for label, scores in ((name, clean), (f"{name}-saved", saved)):
            curves = np.concatenate([episode["progress"] for episode in scores["episodes"]])
            figures[label] = {"correlation": float(np.corrcoef(curves, truth)[0, 1]), "auroc": scores["auroc"]}
            for kind, outcome in (("successes", True), ("failures", False)):
                called_done = [each["success"] > 0.5 for each in scores["episodes"] if each["outcome"] is outcome]
                arms[f"{label}-{kind}"] = tally(called_done)
    audit = stage(out / "audit", "progress audit", f"model={model}", f"data={out / 'expert'}", "episodes=6", "frames=8")
    wrong = audit["kinds"]["wrong_instruction"]
    arms["wrong-instruction"] = tally(np.arange(wrong["clips"]) < wrong["called_done"])
    return {"arms": arms, "figures": figures, "note": "Each line counts the episodes that the model called done."}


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


def _demonstrations(out: Path, seed: int) -> str:
    for name, suites in (("short", STANDARD_SUITES[:3]), ("long", STANDARD_SUITES[3:])):
        stage(out / name, "demos", f"env.tasks={','.join(suites)}", "episodes=16", f"seed={seed}")
    return f"data={out / 'short'},{out / 'long'}"


def _videos(out: Path, tasks: list[str], seed: int) -> str:
    """Film the expert's successes and mistakes, and `mini-libero` as it explores."""
    common = [f"env.tasks={','.join(tasks)}", f"seed={seed + 1}"]
    stage(out / "expert", "demos", *common, *_MAIN_CAMERA, "episodes=3", "mistakes=8")
    stage(out / "played", "demos", *common, "policy=mini-libero", "rollouts=true", "episodes=8", "env.max_steps=260")
    stage(out / "policy", "export", f"data={out / 'played'}", "redraw=[agentview]", "redraw_size=128")
    return f"{out / 'expert'},{out / 'policy'}"
