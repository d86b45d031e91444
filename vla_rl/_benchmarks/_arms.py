"""Learning on simulated arms, in real time and through the guard."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vla_rl._benchmarks._stages import BASKET_MOVED, EVEN_NOISE, Result, shared_clone, stage

_SHIFT = "env.shift={basket_1:[0.07,0]}"
_EARLY_EPISODES = 32


def over_ros(out: Path, seed: int) -> Result:
    """Score one policy in the simulator and over ROS, then learn over ROS with and without guidance."""
    cloned = shared_clone(out)

    def score_directly(name: str, policy: Path) -> Result:
        return stage(out / name, "eval", f"policy={policy}", _SHIFT, "env.max_steps=128")

    def score(name: str, policy: Path) -> Result:
        words = [f"policy={policy}", _SHIFT, "max_steps=128", "starts=official", "episodes=50"]
        return stage(out / name, "rehearse", *words)

    def improve(name: str, episodes: int, guidance: float) -> Path:
        words = [f"policy={cloned}", _SHIFT, "max_steps=128", "algorithm=off_policy", f"episodes={episodes}"]
        stage(out / f"{name}-training", "rehearse", *words, *EVEN_NOISE, f"seed={seed}", f"guidance={guidance}")
        return out / f"{name}-training"

    def learn(suffix: str, guidance: float) -> Result:
        early, late = f"early{suffix}", f"after-rl{suffix}"
        return {
            early: score_directly(early, improve(early, _EARLY_EPISODES, guidance)),
            late: score(late, improve(late, 100, guidance)),
        }

    arms = {"direct": score_directly("direct", cloned), "over-ros": score("over-ros", cloned)}
    with ThreadPoolExecutor(2) as pool:  # each has a network of its own, and mostly waits
        for scores in pool.map(learn, ["", "-guided"], [0, 0.25]):
            arms |= scores
    return {"arms": arms, "note": BASKET_MOVED}


def so101(out: Path, seed: int) -> Result:
    """Record by the leader arm and clone. Then move the mat, and learn from the operator's verdicts alone."""

    def deploy(name: str, policy: Path | str, *words: str) -> Result:
        return stage(out / name, "so101", f"policy={policy}", "max_steps=150", *words)

    deploy("demos", "operator", "episodes=30", f"starts={3 * seed}")
    stage(out / "cloned", "sft", f"data={out / 'demos'}", "steps=1500", f"seed={seed}")
    moved = "mat=0,0.03"
    scoring = [moved, "episodes=30", f"starts={3 * seed + 1}"]
    before = deploy("before", out / "cloned", *scoring)
    learning = ["algorithm=off_policy", "episodes=100", f"starts={3 * seed + 2}", f"seed={seed}"]
    deploy("training", out / "cloned", moved, *learning, *EVEN_NOISE)
    return {"arms": {"before": before, "after": deploy("after", out / "training", *scoring)}}
