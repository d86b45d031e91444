"""Whether a learned progress model saves simulator steps, in a scene where two stages must both be learned."""

from pathlib import Path

from vla_rl._benchmarks._stages import TASK, Result, read_metrics, shared_clone, stage, train_further
from vla_rl._support.files import read_json

_SHIFT = "env.shift={alphabet_soup_1:[-0.045,0],basket_1:[0.1025,0]}"
_VALIDATION_EPISODES = 20
_MOST_BUDGETS = 8  # success alone may wait a long time for its first success
_OFF_POLICY = ["algorithm=off_policy", "validate_every=2"]
_GRPO = [
    "algorithm=grpo",
    "algorithm.groups=1",
    "algorithm.sampling_rounds=1",
    "algorithm.minibatch_size=128",
    "algorithm.reward_to_go=true",
    "validate_every=6",
]
# A group counts only if its episodes differ by a quarter of the task, about four deviations of the model's noise.
_ABOVE_NOISE = ["reward.weight=0.25", "algorithm.min_spread=0.0625"]


def process_rewards(out: Path, seed: int) -> Result:
    """Move both the can and the basket. The model has seen only the usual scene."""
    stage(out / "videos", "demos", f"env.tasks={TASK}", "episodes=10", "mistakes=12", f"seed={seed}")
    stage(out / "critic", "progress fit", f"data={out / 'videos'}", "held_out=0", f"seed={seed}")
    common = [
        f"policy={shared_clone(out)}",
        _SHIFT,
        "env.max_steps=144",
        "episodes=20",
        f"validation_episodes={_VALIDATION_EPISODES}",
        "patience=null",
        f"seed={seed}",
    ]
    learned = ["reward=milestones", f"reward.model={out / 'critic'}", "audit=skip"]
    arms = {  # with their budgets of episodes
        "off-policy-progress": ([*_OFF_POLICY, *learned], 160),
        "off-policy-sparse": ([*_OFF_POLICY, "restarts=0.5"], 320),
        "grpo-progress": ([*_GRPO, *learned, *_ABOVE_NOISE], 624),
        "grpo-sparse": ([*_GRPO, "restarts=0.5"], 864),
    }
    scores = {name: _train_to_90(out / name, [*common, *words], budget) for name, (words, budget) in arms.items()}
    return {
        "arms": scores,
        "before": read_json(out / "off-policy-progress/result.json", "Delete its folder.")["before"],
        "validation_episodes": _VALIDATION_EPISODES,
        "note": "Objects are moved, so these are not LIBERO scores.",
    }


def _train_to_90(out: Path, words: list[str], budget: int) -> Result:
    """Train for `budget` episodes, and as many again while 90% has not been reached. The curve is of the first."""
    first = stage(out, "train", *words, f"max_episodes={budget}")
    run = first
    folder = out
    for episodes in range(2 * budget, _MOST_BUDGETS * budget + 1, budget):
        if _steps_to_90(folder) is not None:
            break
        further = out.with_name(f"{out.name}-{episodes}")
        run = train_further(folder, further, *words, f"max_episodes={episodes}")
        folder = further
    steps = {"steps_to_90": _steps_to_90(folder), "training_steps": run["training_steps"]}
    return run["after"] | steps | {"curve": first["curve"]}


def _steps_to_90(run: Path) -> int | None:
    """Return the simulator steps of training until a validation first scored 90%, or None if none did."""
    return next((row["env_steps"] for row in read_metrics(run) if row.get("validation_success", 0) >= 0.9), None)
