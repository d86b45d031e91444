"""Whether a learned progress model saves simulator steps, in a scene where two stages must both be learned."""

from pathlib import Path

from vla_rl._benchmarks._stages import TASK, Result, read_metrics, shared_clone, stage

_SHIFT = "env.shift={alphabet_soup_1:[-0.045,0],basket_1:[0.1025,0]}"
_VALIDATION_EPISODES = 20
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
    arms = {  # success alone gets restarts and the larger budgets, so that it can arrive too
        "off-policy-progress": [*_OFF_POLICY, *learned, "max_episodes=160"],
        "off-policy-sparse": [*_OFF_POLICY, "restarts=0.5", "max_episodes=320"],
        "grpo-progress": [*_GRPO, *learned, *_ABOVE_NOISE, "max_episodes=624"],
        "grpo-sparse": [*_GRPO, "restarts=0.5", "max_episodes=1440"],
    }
    scores = {}
    for name, words in arms.items():
        run = stage(out / name, "train", *common, *words)
        steps = {"steps_to_90": _steps_to_90(out / name), "training_steps": run["training_steps"]}
        scores[name] = run["after"] | steps | {"curve": run["curve"]}
    return {
        "arms": scores,
        "before": run["before"],
        "validation_episodes": _VALIDATION_EPISODES,
        "note": "Objects are moved, so these are not LIBERO scores.",
    }


def _steps_to_90(run: Path) -> int | None:
    """Return the simulator steps of training until a validation first scored 90%, or None if none did."""
    return next((row["env_steps"] for row in read_metrics(run) if row.get("validation_success", 0) >= 0.9), None)
