"""How the policy that comes with the package is made: `policy=mini-libero`."""

from pathlib import Path

from vla_rl._benchmarks._stages import DEEP_CLONE, STANDARD_SUITES, Result, stage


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


def _demonstrations(out: Path, seed: int) -> str:
    for name, suites in (("short", STANDARD_SUITES[:3]), ("long", STANDARD_SUITES[3:])):
        stage(out / name, "demos", f"env.tasks={','.join(suites)}", "episodes=16", f"seed={seed}")
    return f"data={out / 'short'},{out / 'long'}"
