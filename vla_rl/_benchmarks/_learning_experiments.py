"""The experiments behind the docs' figures, as chains of ordinary commands.

A stopped experiment goes on from its last finished stage when it is started again with the same folder.
"""

import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.files import read_json
from vla_rl._support.stats import outcomes, paired, tally

STANDARD_SUITES = ["libero_spatial", "libero_object", "libero_goal", "libero_10"]
_SCRIPTS = Path(__file__).parents[1] / "scripts"
_TASK = "libero_object/0"
_THREE_TASKS = [_TASK, "libero_object/1", "libero_object/2"]
_PPO = ["algorithm=ppo", "algorithm.episodes=32", "algorithm.critic_warmup=0", "algorithm.temperature=0.7"]
_PPO += ["algorithm.gamma=0.97", "algorithm.gae_lambda=0.8"]
_PROGRESS_TASKS = [_TASK, "libero_spatial/2", "libero_goal/0", "libero_goal/1", "libero_goal/7"]


def _stage(out: Path, command: str, *words: str) -> dict[str, Any]:
    """The command "rehearse" is the script of that name: a deployment on the simulated arm."""
    if not (
        (out / "result.json").exists() and read_json(out / "result.json", "Delete its folder.").get("finished", True)
    ):
        if (out / "latest" / "policy.safetensors").exists():
            words = ("resume=true",)
        elif out.exists():
            out.rename(out.with_name(f"{out.name}-unfinished-{time.time_ns()}"))
        arguments = [*words, f"out={out}"]
        program = [sys.executable, "-P", "-m", "vla_rl", *command.split()]
        program, shown = ([str(_SCRIPTS / command)], "scripts/") if command == "rehearse" else (program, "vla-rl ")
        say(f"\n$ {shown}{command} {shlex.join(arguments)}")
        if code := subprocess.Popen([*program, *arguments]).wait():
            raise SystemExit(code)
    return read_json(out / "result.json", "Delete its folder.")


def _learn(out: Path, seed: int, recipe: str) -> dict[str, Any]:
    """Clone on the usual scene, move the basket, and recover by RL with no new demonstrations."""
    _stage(out / "demos", "demos", f"env.tasks={_TASK}", "episodes=50", f"seed={seed}")
    _stage(out / "cloned", "sft", f"data={out / 'demos'}", "steps=2000", f"seed={seed}")
    unshifted = _stage(out / "cloned-unshifted", "eval", f"policy={out / 'cloned'}")
    trained = _stage(out / "rl", "train", f"recipe={recipe}", f"policy={out / 'cloned'}", f"seed={seed}")
    shutil.copytree(out / "rl" / "checkpoint", out / "checkpoint", dirs_exist_ok=True)
    shutil.copy(out / "rl" / "report.html", out)
    arms = {"cloned-unshifted": unshifted, "before": trained["before"], "after": trained["after"]}
    kept = {key: trained[key] for key in ("before", "after", "gain", "protocol", "training_episodes")}
    return kept | {
        "arms": arms,
        "note": "Only cloned-unshifted is a LIBERO score: the basket is moved in the others.",
    }


def _confirmed(recipe: str) -> Callable[[Path, int], dict[str, Any]]:
    def experiment(out: Path, seed: int) -> dict[str, Any]:
        from vla_rl.sim._render.egl import select_device

        select_device()  # the last stage needs OpenGL: say so now, not in ten minutes
        result = _learn(out, seed, recipe)
        policy = f"policy={out / 'rl'}"
        result["arms"]["after-official"] = _stage(
            out / "official", "eval", policy, "setting=trained", "env.engine=official"
        )
        return result

    return experiment


def _expert(out: Path, seed: int) -> dict[str, Any]:
    """The expert is deterministic and the starts are fixed, so the seed plays no part."""
    results = {suite: _stage(out / suite, "eval", "policy=scripted", f"env.tasks={suite}") for suite in STANDARD_SUITES}
    return {"arms": {name: score for result in results.values() for name, score in result["tasks"].items()}}


def _progress(out: Path, seed: int) -> dict[str, Any]:
    """Fit a critic on five tasks, and audit it on placements that it has not seen."""
    tasks = f"env.tasks={','.join(_PROGRESS_TASKS)}"
    _stage(out / "demos", "demos", tasks, "episodes=20", "mistakes=20", f"seed={seed}")
    _stage(out / "critic", "progress fit", f"data={out / 'demos'}", f"seed={seed}")
    audit = _stage(out / "audit", "progress audit", f"model={out / 'critic'}", "episodes=5", f"seed={seed}")
    arms = {kind: tally(np.arange(count["clips"]) < count["called_done"]) for kind, count in audit["kinds"].items()}
    return {"arms": arms, "note": "Each line counts the clips that the critic called done.", "checks": audit["checks"]}


def _curation(out: Path, seed: int) -> dict[str, Any]:
    """Clone a spoiled data set with and without curation. The critic is fitted on other episodes."""
    task, data, common = f"env.tasks={_TASK}", f"data={out / 'spoiled'}", ("steps=1000", f"seed={seed}")
    _stage(out / "trusted", "demos", task, "episodes=5", "mistakes=8", f"seed={2 * seed + 1}")
    _stage(out / "spoiled", "demos", task, "episodes=12", "mistakes=36", f"seed={2 * seed}")
    _stage(out / "critic", "progress fit", f"data={out / 'trusted'}", f"seed={seed}")
    _stage(out / "curation", "progress curate", data, f"model={out / 'critic'}", "frames=24")
    _stage(out / "plain", "sft", data, *common)
    _stage(out / "curated", "sft", data, f"curation={out / 'curation'}", *common)
    score = _stage(out / "scores", "eval", f"policy={out / 'curated'}", f"compare={out / 'plain'}")
    gain = score["compared"].pop("paired")
    return {"arms": {"plain": score.pop("compared"), "curated": score}, "gain": gain}


def _one_clone(out: Path) -> str:
    """The same for every seed, as a paper's checkpoint is: clones differ widely in how far a scene may move."""
    _stage(out / "demos", "demos", f"env.tasks={_TASK}", "episodes=30")
    _stage(out / "cloned", "sft", f"data={out / 'demos'}", "steps=1000")
    return f"policy={out / 'cloned'}"


def _usual_critic(out: Path, seed: int) -> Path:
    _stage(out / "videos", "demos", f"env.tasks={_TASK}", "episodes=10", "mistakes=12", f"seed={seed}")
    _stage(out / "critic", "progress fit", f"data={out / 'videos'}", f"seed={seed}")
    return out / "critic"


def _process_rewards(out: Path, seed: int) -> dict[str, Any]:
    """Both the can and the basket are moved, so two stages must be learned. The critic saw only the usual scene."""
    seeded, policy, critic = f"seed={seed}", _one_clone(out), _usual_critic(out, seed)
    common = [policy, "env.shift={alphabet_soup_1:[-0.04,0],basket_1:[0.095,0]}", seeded]
    common += ["env.max_steps=128", "iterations=48", "patience=null", "algorithm.minibatch_size=128"]
    common += ["validate_every=6", "validation_episodes=8", "episodes=20"]
    grpo = ["algorithm.groups=2", "algorithm.sampling_rounds=1", "algorithm.temperature=0.7"]
    grpo, ppo = [*grpo, "algorithm.reward_to_go=true"], [*_PPO, "algorithm.episodes=16"]
    halfway = ["reward=milestones", "reward.milestones=2", "reward.weight=0.5"]
    learned = [*halfway, f"reward.model={critic}"]
    arms = {
        "grpo-progress": grpo + learned,
        "grpo-sparse": grpo,
        "ppo-sparse": ppo,
        "ppo-progress": ppo + learned,
        "grpo-srpo": [*grpo, "reward=srpo", "reward.model=srpo:microsoft/resnet-18", "reward.model.image_size=64"],
        "truth": [*grpo, *halfway, "reward.model=truth"],
    }
    runs = {name: _stage(out / name, "train", *common, *words) for name, words in arms.items()}
    scores = {name: run["after"] | {key: run[key] for key in ("mean_success", "curve")} for name, run in runs.items()}
    return {
        "arms": scores,
        "before": runs["truth"]["before"],
        "validation_episodes": 8,
        "note": "Objects are moved, so these are not LIBERO scores.",
    }


def _few_demos(out: Path, seed: int) -> str:
    """One policy for three tasks, from three demonstrations of each."""
    _stage(out / "demos", "demos", f"env.tasks={','.join(_THREE_TASKS)}", "episodes=3", f"seed={seed}")
    _stage(out / "cloned", "sft", f"data={out / 'demos'}", "steps=1000", f"seed={seed}")
    return f"policy={out / 'cloned'}"


def _steering(out: Path, seed: int) -> dict[str, Any]:
    policy, seeded, warm = _few_demos(out, seed), f"seed={seed}", "temperature=0.5"
    rollouts = ("rollouts=true", warm, "episodes=60", "env.max_steps=160", f"seed={seed + 1}")
    _stage(out / "rollouts", "demos", policy, *rollouts)
    data = f"data={out / 'demos'},{out / 'rollouts'}"
    _stage(out / "vgps-critic", "critic", policy, data, "method=calql", warm, seeded)
    _stage(out / "deas-critic", "critic", policy, data, "method=deas", seeded)
    arms = {"greedy": [], "base": ["greedy=false", warm], "random": ["steering=random", warm]}
    arms |= {name: [f"steering={out / f'{name}-critic'}", warm] for name in ("vgps", "deas")}
    arms |= {f"vgps-{count}": [*arms["vgps"], f"candidates={count}"] for count in (4, 64) if seed == 0}
    scores = {name: _stage(out / name, "eval", policy, *words, seeded) for name, words in arms.items()}
    for score in scores.values():
        score["gain"] = {
            other: paired(outcomes(score), outcomes(scores[other])) for other in ("base", "random", "greedy")
        }
    from vla_rl._benchmarks._steering_cost import steering_cost  # brings torch

    return {"arms": scores, "cost": steering_cost(out / "cloned", out / "vgps-critic")}


def _several_tasks(out: Path, seed: int) -> dict[str, Any]:
    """The papers' setting: few demonstrations, RL, and the official starts as they are."""
    words = [_few_demos(out, seed), *_PPO, "reward=stage", f"seed={seed}"]
    run = _stage(out / "rl", "train", *words, "iterations=12", "validate_every=4", "validation_episodes=8")
    return {"arms": {name: run[name] for name in ("before", "after")}, "gain": run["gain"]}


def _cost_limit(out: Path, seed: int) -> dict[str, Any]:
    """A bottle is put where the hand knocks it, which hardly hinders the task. GRPO trains with and without a limit."""
    shift = "env.shift={salad_dressing_1:[-0.19,-0.01]}"
    words = [_one_clone(out), shift, "env.max_steps=128", f"seed={seed}"]
    words += ["algorithm.groups=2", "algorithm.sampling_rounds=1", "algorithm.temperature=0.5", "iterations=36"]
    words += ["algorithm.reward_to_go=true", "algorithm.minibatch_size=128", "patience=null"]
    words += ["validate_every=6", "validation_episodes=8"]
    limits = {"limited": ["algorithm.cost_limit=0.25"], "unlimited": []}
    runs = {name: _stage(out / name, "train", *words, *more) for name, more in limits.items()}
    arms = {"cloned": runs["limited"]["before"]} | {name: run["after"] for name, run in runs.items()}
    sampled = ("env.max_steps=128", "greedy=false", "temperature=0.5", f"seed={seed}")
    for name in ("cloned", *limits):  # the limit is on the policy as it explores
        arms[f"{name}-sampled"] = _stage(out / f"{name}-sampled", "eval", f"policy={out / name}", shift, *sampled)
    return {"arms": arms, "note": "A bottle is moved, so these are not LIBERO scores."}


def _flow(out: Path, seed: int) -> dict[str, Any]:
    """The quickstart's task, with a flow head that PPO trains through flow-SDE."""
    _stage(out / "demos", "demos", f"env.tasks={_TASK}", "episodes=30", f"seed={seed}")
    _stage(out / "cloned", "sft", f"data={out / 'demos'}", "policy.head=flow_sde", "steps=2000", f"seed={seed}")
    run = _stage(out / "rl", "train", "recipe=quickstart_flow", f"policy={out / 'cloned'}", f"seed={seed}")
    arms = {name: run[name] for name in ("before", "after")}
    return {"arms": arms, "gain": run["gain"], "note": "The basket is moved, so these are not LIBERO scores."}


def _vlm(out: Path, seed: int) -> dict[str, Any]:
    """Real pretrained weights through every command. It is too short to show any gain from RL."""
    seeded, backbone = f"seed={seed}", "policy=HuggingFaceTB/SmolVLM-256M-Instruct"
    _stage(out / "demos", "demos", f"env.tasks={_TASK}", "episodes=3", "env.image_size=128", seeded)
    head = ["policy.head=gaussian", "policy.freeze_backbone=true"]
    _stage(out / "cloned", "sft", f"data={out / 'demos'}", backbone, *head, "steps=1500", seeded)
    words = [f"policy={out / 'cloned'}", "policy.freeze_backbone=false", "policy.lora=8", "reward=stage", seeded]
    words += ["algorithm.groups=1", "algorithm.group_size=3", "algorithm.epochs=1", "algorithm.microbatch_size=4"]
    _stage(out / "rl", "train", *words, "env.max_steps=32", "iterations=1", "episodes=1", "validation_episodes=1")
    return {"arms": {"after": _stage(out / "scores", "eval", f"policy={out / 'rl' / 'latest'}", "episodes=3")}}


def _arm(out: Path, seed: int) -> dict[str, Any]:
    """One policy in the simulator and over ROS; then RL over ROS, with and without guidance. It runs in real time."""
    policy, critic, shift = _one_clone(out), _usual_critic(out, seed), "env.shift={basket_1:[0.07,0]}"
    direct = _stage(out / "direct", "eval", policy, shift, "env.max_steps=128")

    def score(name: str, policy: str) -> dict[str, Any]:
        return _stage(out / name, "rehearse", policy, shift, "max_steps=128", "starts=official", "episodes=50")

    def improve(name: str, guidance: float) -> dict[str, Any]:
        words = [policy, shift, "max_steps=128", "recipe=arm", f"reward.model={critic}", "episodes=200", f"seed={seed}"]
        _stage(out / f"{name}-training", "rehearse", *words, f"guidance={guidance}")
        return score(name, f"policy={out / f'{name}-training'}")

    with ThreadPoolExecutor(3) as pool:  # each has a network of its own, and mostly waits
        runs = {"over-ros": pool.submit(score, "over-ros", policy)}
        runs |= {
            name: pool.submit(improve, name, share) for name, share in (("after-rl", 0), ("after-rl-guided", 0.25))
        }
    arms = {"direct": direct} | {name: run.result() for name, run in runs.items()}
    return {"arms": arms, "note": "The basket is moved, so these are not LIBERO scores."}


EXPERIMENTS: dict[str, Callable[[Path, int], dict[str, Any]]] = {
    "quickstart": lambda out, seed: _learn(out, seed, "quickstart"),
    "grpo": _confirmed("quickstart"),
    "ppo": _confirmed("quickstart_ppo"),
    "expert": _expert,
    "expert-current": _expert,  # scripts/reproduce runs this one in the current tier
    "progress": _progress,
    "curation": _curation,
    "process-rewards": _process_rewards,
    "steering": _steering,
    "several-tasks": _several_tasks,
    "cost-limit": _cost_limit,
    "flow": _flow,
    "vlm": _vlm,
    "arm": _arm,
}
