"""Off-policy RL, distillation and steering, in five scenes where one object has moved since the demonstrations."""

import statistics
from pathlib import Path
from typing import NamedTuple

from vla_rl._benchmarks._stages import FROZEN_VLM, Result, shared_clone, stage, train_further
from vla_rl._support.stats import outcomes, tally


class Scene(NamedTuple):
    """A task, and how far one of its objects is moved, in metres."""

    task: str
    shift: dict[str, list[float]]

    @property
    def moved(self) -> str:
        """The word that asks a command for this shift."""
        offsets = ",".join(f"{name}:[{x},{y}]" for name, (x, y) in self.shift.items())
        return f"env.shift={{{offsets}}}"


# The defaults were chosen on the first two tasks. No shift puts one object into another.
SCENES = {
    "basket": Scene("libero_object/0", {"basket_1": [0.1, 0]}),
    "bowl": Scene("libero_spatial/2", {"akita_black_bowl_1": [-0.06, 0]}),
    "plate": Scene("libero_goal/8", {"plate_1": [0, 0.06]}),
    "ketchup": Scene("libero_object/4", {"ketchup_1": [0.05, 0]}),
    "stove": Scene("libero_goal/1", {"akita_black_bowl_1": [0, -0.08]}),
}
_BOTH_MOVED = Scene("libero_object/0", {"alphabet_soup_1": [-0.04, 0], "basket_1": [0.095, 0]})
_NOTE = "Episodes are cut short and most scenes are changed, so these are not LIBERO scores."
_MAX_STEPS = 160
_EPISODES = 20
_STEP_LIMIT = f"env.max_steps={_MAX_STEPS}"
_STARTS = f"episodes={_EPISODES}"
_BUDGETS = (120, 160)
_ON_POLICY = {
    "grpo": ["algorithm=grpo", "algorithm.groups=2", "algorithm.sampling_rounds=1"],
    "ppo": ["algorithm=ppo", "algorithm.episodes=16", "algorithm.critic_warmup=0", "algorithm.gae_lambda=0.8"],
}


def off_policy(out: Path, seed: int) -> Result:
    """Learn each scene from success alone. Score the checkpoint after 120 episodes, and after 160."""
    arms = {}
    for name, scene in SCENES.items():
        words = [*_training(out / name, scene, seed), "algorithm=off_policy"]
        first, second = (out / name / str(budget) for budget in _BUDGETS)
        early = stage(first, "train", *words, f"max_episodes={_BUDGETS[0]}")
        late = train_further(first, second, *words, f"max_episodes={_BUDGETS[1]}")
        arms[f"{name}-before"] = early["before"]
        arms[f"{name}-{_BUDGETS[0]}"] = early["after"]
        arms[f"{name}-{_BUDGETS[1]}"] = late["after"] | {"curve": late["curve"]}
    median = statistics.median(arms[f"{name}-{_BUDGETS[0]}"]["rate"] for name in SCENES)
    return {"arms": arms, "median_at_120": median, "validation_episodes": 8, "note": _NOTE}


def on_policy(out: Path, seed: int) -> Result:
    """Give GRPO and PPO the same scenes, reward and 160 episodes."""
    arms = {}
    for name, scene in SCENES.items():
        for algorithm, settings in _ON_POLICY.items():
            words = [
                *_training(out / name, scene, seed),
                *settings,
                "algorithm.temperature=0.7",
                f"max_episodes={_BUDGETS[1]}",
            ]
            arms[f"{name}-{algorithm}"] = stage(out / name / algorithm, "train", *words)["after"]
    return {"arms": arms, "note": _NOTE}


def scattered(out: Path, seed: int) -> Result:
    """Learn the first task with its objects scattered anew in each episode, so that no one correction fits all."""
    scene = ["env.perturb=[layout]", _STEP_LIMIT, "episodes=50"]
    learning = ["algorithm=off_policy", "max_episodes=1000", "validate_every=25", "validation_episodes=32"]
    policy = f"policy={shared_clone(out, SCENES['basket'].task)}"
    run = stage(out / "rl", "train", policy, *scene, *learning, "patience=null", f"seed={seed}")
    return {"arms": {"before": run["before"], "after": run["after"]}, "note": _NOTE}


def libero_reward(out: Path, seed: int) -> Result:
    """Learn off-policy with both the can and the basket moved: on success alone, and with `model=libero` as well."""
    words = [*_training(out, _BOTH_MOVED, seed), "algorithm=off_policy", "max_episodes=120", "validate_every=3"]
    rewards = {"success": [], "progress": ["reward=milestones", "reward.model=libero", "audit=skip"]}
    runs = {name: stage(out / name, "train", *words, *reward) for name, reward in rewards.items()}
    arms = {name: run["after"] | {key: run[key] for key in ("mean_success", "curve")} for name, run in runs.items()}
    return {"arms": arms, "validation_episodes": 8, "note": _NOTE}


def pretrained_vlm(out: Path, seed: int) -> Result:
    """Clone a head on SmolVLM-256M's frozen weights, and learn the first scene off-policy."""
    scene = SCENES["basket"]
    seeded = f"seed={seed}"
    stage(out / "demos", "demos", f"env.tasks={scene.task}", "episodes=20", seeded)
    stage(out / "cloned", "sft", f"data={out / 'demos'}", *FROZEN_VLM, "steps=3000", seeded)
    changed = [f"policy={out / 'cloned'}", scene.moved, _STEP_LIMIT, _STARTS]
    learning = ["algorithm=off_policy", "max_episodes=96", "validate_every=6", "validation_episodes=8"]
    run = stage(out / "rl", "train", *changed, *learning, "patience=null", seeded)
    return {"arms": {"before": run["before"], "after": run["after"]}, "gain": run["gain"], "note": _NOTE}


def distillation(out: Path, seed: int) -> Result:
    """Learn two scenes off-policy, and then teach each to its clone's own weights."""
    arms: Result = {}
    for name in ("basket", "ketchup"):
        words = _training(out / name, SCENES[name], seed)
        teacher = stage(out / name / "teacher", "train", *words, "algorithm=off_policy", "max_episodes=120")
        distil = ["algorithm=distill", f"algorithm.teacher={out / name / 'teacher'}", "max_episodes=160"]
        student = stage(out / name / "student", "train", *words, *distil)
        arms |= {f"{name}-teacher": teacher["after"], f"{name}-student": student["after"]}
    return {"arms": arms}


def steering(out: Path, seed: int) -> Result:
    """Train critics on 200 rollouts of each changed scene. Steer there, and in the usual one, which they never saw."""
    from vla_rl._benchmarks._imitator import score_imitator  # brings torch

    scores: dict[str, list[Result]] = {}
    for name, scene in SCENES.items():
        folder = out / name
        common = [f"policy={shared_clone(folder, scene.task)}", f"seed={seed}"]
        changed = [_STEP_LIMIT, scene.moved]
        stage(folder / "rollouts", "demos", *common, *changed, "rollouts=true", "episodes=200")
        for critic, method in (("vgps", "calql"), ("deas", "deas")):
            stage(folder / f"{critic}-critic", "critic", *common, f"data={folder / 'rollouts'}", f"method={method}")
        pickers = {"greedy": [], **{each: [f"steering={folder / f'{each}-critic'}"] for each in ("vgps", "deas")}}
        arms = {picker: [*words, *changed] for picker, words in (pickers | {"random": ["steering=random"]}).items()}
        arms |= {f"usual-{picker}": [*words, _STEP_LIMIT] for picker, words in pickers.items()}
        for arm, words in arms.items():
            scores.setdefault(arm, []).append(stage(folder / arm, "eval", *common, *words, _STARTS))
        imitator = score_imitator(folder / "imitator", folder / "deas-critic", *scene, _MAX_STEPS, _EPISODES)
        scores.setdefault("imitator", []).append(imitator)
    pooled = {
        arm: tally(outcomes(*own)) | {"by_scene": [score["successes"] for score in own]} for arm, own in scores.items()
    }
    return {"arms": pooled, "note": _NOTE}


def _training(out: Path, scene: Scene, seed: int) -> list[str]:
    return [
        f"policy={shared_clone(out, scene.task)}",
        scene.moved,
        _STEP_LIMIT,
        _STARTS,
        "validate_every=5",
        "validation_episodes=8",
        "patience=null",
        f"seed={seed}",
    ]
