"""The published methods that build on the off-policy learner, and those that learn from preferences."""

import statistics
from pathlib import Path

from vla_rl._benchmarks._changed_scenes import SCENES
from vla_rl._benchmarks._stages import EVEN_NOISE, WIDE_NOISE, Result, read_metrics, shared_clone, stage
from vla_rl._settings.preferences import METHODS
from vla_rl._support.files import write_text

_SCENE = SCENES["basket"]
_CHANGED = [_SCENE.moved, "env.max_steps=160"]
_BUDGET = ["max_episodes=64", "episodes=20", "validate_every=4", "validation_episodes=8", "patience=null"]

# No VLM that can plan runs on a CPU. These plans were written by a language model that was told the task and the names.
_TASK = "task: pick up the alphabet soup and place it in the basket"
_PLANS = {
    "kagi": "{item} | 0.1\n{item} | 0\n{item} | 0.22\n{place} | 0.25\n{place} | 0.15",
    "text2reward": (
        "reach | closeness(distance(hand, {item}), 0.2) | distance(hand, {item}) < 0.05\n"
        "lift | (height({item}) - height(start({item}))) / 0.05 | height({item}) > height(start({item})) + 0.05\n"
        "carry | closeness(horizontal({item}, {place}), 0.2) | horizontal({item}, {place}) < 0.03"
    ),
}
_RIGHT_NAMES = {"item": "alphabet_soup_1", "place": "basket_1"}
_WRONG_NAMES = {"item": "milk_1", "place": "butter_1"}


def methods(out: Path, seed: int) -> Result:
    """Give each method the moved basket and 64 episodes. Those that add guidance also run with it made random."""
    policy = f"policy={shared_clone(out)}"
    unified, muddled = _unified_clones(out)
    rollouts = ["rollouts=true", "exploration=edits", "episodes=24"]
    stage(out / "videos", "demos", policy, *_CHANGED, *rollouts, f"seed={seed + 100}")
    videos = ["algorithm=v_ptr", f"algorithm.videos={out / 'videos'}"]
    judged = ["reward=milestones", "audit=skip"]  # the random critic would not pass
    runs = {
        "control": [],
        "cqn": ["algorithm=cqn"],
        "cqn-as": ["algorithm=cqn_as"],
        "modem": ["algorithm=modem"],
        "v-ptr": videos,
        "varl": ["algorithm=varl", "algorithm.scripted_accuracy=0.8"],
        "kagi": _planned(out, "kagi", _RIGHT_NAMES),
        "text2reward": _planned(out, "text2reward", _RIGHT_NAMES),
        "vlac-unified": [f"policy={unified}", *judged, f"reward.model=policy:{unified}"],
        "pebble": ["reward=pebble"],
        "v-ptr-random": [*videos, "algorithm.video_steps=0"],
        "varl-random": ["algorithm=varl", "algorithm.scripted_accuracy=0.125"],
        "kagi-random": _planned(out, "kagi", _WRONG_NAMES),
        "text2reward-random": _planned(out, "text2reward", _WRONG_NAMES),
        "vlac-unified-random": [f"policy={unified}", *judged, f"reward.model=policy:{muddled}"],
        "pebble-random": ["reward=pebble", "reward.wrong=0.5"],
    }
    arms: Result = {}
    for name, words in runs.items():
        if not any(word.startswith("algorithm=") for word in words):
            words = ["algorithm=off_policy", *words]
        start = "vlac-unified-before" if name.startswith("vlac-unified") else "before"
        if start == "before":
            words = [policy, *words]
        result = stage(out / name, "train", *_CHANGED, *_BUDGET, *words, *EVEN_NOISE, f"seed={seed}")
        arms |= {start: result["before"], name: result["after"] | {"solved_in_training": _solved(out / name)}}
    return {"arms": arms, "note": "The scene is changed and episodes are cut short, so these are not LIBERO scores."}


def _solved(run: Path) -> float:
    """The share of its training episodes. It tells apart methods that all end near 100%."""
    return statistics.mean(row["sampled_success"] for row in read_metrics(run) if "sampled_success" in row)


def _unified_clones(out: Path) -> tuple[Path, Path]:
    """A clone that also judges progress, and the same with a critic's head of random weights."""
    from vla_rl._nn.noise import seeded  # these bring torch
    from vla_rl._nn.pair_head import PairHead
    from vla_rl.checkpoint import load_policy, save_policy

    unified = out / "unified"
    stage(unified, "sft", f"data={out / 'demos'}", "steps=1000", WIDE_NOISE, "policy.critic=true")
    policy = load_policy(unified)
    with seeded(0):
        policy.pair_head = PairHead(few_shot=False)
    save_policy(policy, out / "muddled")
    return unified, out / "muddled"


def _planned(out: Path, reward: str, names: dict[str, str]) -> list[str]:
    path = out / f"{reward}-{names['item']}.txt"
    write_text(path, f"{_TASK}\n{_PLANS[reward].format(**names)}\n")
    return [f"reward={reward}", f"reward.plan={path}"]


def preferences(out: Path, seed: int) -> Result:
    """Fit each method on 100 labels, and order pairs of other episodes whose clips begin at the same step."""
    stores = {
        "clean": ("own", []),
        "noisy": ("own", ["wrong=0.2"]),
        "voted": ("own", ["wrong=0.2", "votes=3"]),
        "test": ("test", ["labels=400", "same_time=1"]),
        "other": ("other", []),
    }
    for number, (name, task) in enumerate(
        {"own": _SCENE.task, "test": _SCENE.task, "other": "libero_object/4"}.items()
    ):
        recorded = [f"env.tasks={task}", "env.cameras=[agentview]", "episodes=10", "mistakes=20"]
        stage(out / f"{name}-episodes", "demos", *recorded, f"seed={3 * seed + number}")
    for name, (episodes, words) in stores.items():
        data = f"data={out / f'{episodes}-episodes'}"
        stage(out / name, "preferences label", data, "labeller=truth", *words, f"seed={seed}")

    borrow = f"borrow={out / 'other'}"
    fits = {method: ("clean", method, [borrow] if method == "pearl" else []) for method in METHODS}
    fits |= {f"{method}-25": ("clean", method, ["labels=25"]) for method in ("pebble", "ipl", "reed", "prior", "rapl")}
    fits |= {
        "language-25": ("clean", "language", ["labels=25"]),
        "pebble-5": ("clean", "pebble", ["labels=5"]),
        "pearl-5": ("clean", "pearl", ["labels=5", borrow]),
        "pebble-noisy": ("noisy", "pebble", []),
        "pebble-voted": ("voted", "pebble", []),
        "primt-voted": ("voted", "primt", []),
    }
    arms = {}
    for name, (store, method, words) in fits.items():
        common = [f"store={out / store}", f"test={out / 'test'}", f"method={method}", f"seed={seed}"]
        arms[name] = stage(out / "fits" / name, "preferences fit", *common, *words)["test"]
    return {"arms": arms, "note": "Each line counts the held-out pairs that are put in the right order."}
