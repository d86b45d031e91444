"""The experiments on RL and steering."""

import shutil
from pathlib import Path

from vla_rl._benchmarks._stages import BASKET_MOVED, FROZEN_VLM, TASK, WIDE_NOISE, Result, shared_clone, stage
from vla_rl._support.stats import outcomes, paired

_THREE_TASKS = [TASK, "libero_object/1", "libero_object/2"]
_PPO = [
    "algorithm=ppo",
    "algorithm.critic_warmup=0",
    "algorithm.temperature=0.7",
    "algorithm.gamma=0.97",
    "algorithm.gae_lambda=0.8",
    "algorithm.value_features=false",
]
_SMALL_GRPO = ["algorithm.groups=2", "algorithm.sampling_rounds=1", "algorithm.reward_to_go=true"]
_SHORT_EPISODES = [
    "env.max_steps=128",
    "patience=null",
    "algorithm.minibatch_size=128",
    "validate_every=6",
    "validation_episodes=8",
]


def recover(out: Path, seed: int, recipe: str, demos: int = 50, steps: int = 2000) -> Result:
    """Clone on the usual scene, move the basket, and recover by RL with no new demonstrations."""
    stage(out / "demos", "demos", f"env.tasks={TASK}", f"episodes={demos}", f"seed={seed}")
    stage(out / "cloned", "sft", f"data={out / 'demos'}", f"steps={steps}", WIDE_NOISE, f"seed={seed}")
    unshifted = stage(out / "cloned-unshifted", "eval", f"policy={out / 'cloned'}")
    trained = stage(out / "rl", "train", f"recipe={recipe}", f"policy={out / 'cloned'}", f"seed={seed}")
    shutil.copytree(out / "rl" / "checkpoint", out / "checkpoint", dirs_exist_ok=True)
    shutil.copy(out / "rl" / "report.html", out)
    return {
        **{key: trained[key] for key in ("before", "after", "gain", "protocol", "training_episodes")},
        "arms": {"cloned-unshifted": unshifted, "before": trained["before"], "after": trained["after"]},
        "note": "Only cloned-unshifted is a LIBERO score: the basket is moved in the others.",
    }


def recover_and_confirm(out: Path, seed: int, recipe: str) -> Result:
    """Run `recover`, and score its policy again in the official simulator."""
    from vla_rl.sim.runtime import select_device

    select_device()  # the last stage needs OpenGL: say so now, not in ten minutes
    result = recover(out, seed, recipe)
    words = [f"policy={out / 'rl'}", "setting=trained", "env.engine=official"]
    result["arms"]["after-official"] = stage(out / "official", "eval", *words)
    return result


def steering(out: Path, seed: int) -> Result:
    """Train two critics offline, and compare their picks with greedy decoding, one sample and a random pick."""
    from vla_rl._benchmarks._steering_cost import steering_cost  # brings torch

    policy = f"policy={_clone_from_few_demos(out, seed)}"
    seeded = f"seed={seed}"
    rollouts = ["rollouts=true", "episodes=60", "env.max_steps=160", f"seed={seed + 1}"]
    stage(out / "rollouts", "demos", policy, *rollouts)
    data = f"data={out / 'demos'},{out / 'rollouts'}"
    stage(out / "vgps-critic", "critic", policy, data, "method=calql", seeded)
    stage(out / "deas-critic", "critic", policy, data, "method=deas", seeded)

    arms = {
        "greedy": [],
        "base": ["greedy=false", "temperature=0.5"],
        "random": ["steering=random"],
        "vgps": [f"steering={out / 'vgps-critic'}"],
        "deas": [f"steering={out / 'deas-critic'}"],
    }
    scores = {name: stage(out / name, "eval", policy, *words, seeded) for name, words in arms.items()}
    for score in scores.values():
        baselines = ("base", "random", "greedy")
        score["gain"] = {other: paired(outcomes(score), outcomes(scores[other])) for other in baselines}
    return {"arms": scores, "cost": steering_cost(out / "cloned", out / "vgps-critic")}


def several_tasks(out: Path, seed: int) -> Result:
    """Follow the papers' setting: few demonstrations, RL, and the official starts as they are."""
    words = [f"policy={_clone_from_few_demos(out, seed)}", *_PPO, "algorithm.episodes=32", "reward=stage"]
    budget = ["iterations=12", "validate_every=4", "validation_episodes=8"]
    run = stage(out / "rl", "train", *words, *budget, f"seed={seed}")
    return {"arms": {"before": run["before"], "after": run["after"]}, "gain": run["gain"]}


def cost_limit(out: Path, seed: int) -> Result:
    """Put a bottle where the hand knocks it, which hardly hinders the task. Train with and without a limit."""
    shift = "env.shift={salad_dressing_1:[-0.19,-0.01]}"
    seeded = f"seed={seed}"
    grpo = [*_SMALL_GRPO, "algorithm.temperature=0.5"]
    words = [f"policy={shared_clone(out)}", shift, *_SHORT_EPISODES, *grpo, "iterations=36", seeded]
    limited = stage(out / "limited", "train", *words, "algorithm.cost_limit=0.25")
    unlimited = stage(out / "unlimited", "train", *words)

    arms = {"cloned": limited["before"], "limited": limited["after"], "unlimited": unlimited["after"]}
    sampled = [shift, "env.max_steps=128", "greedy=false", "temperature=0.5", seeded]
    for name in list(arms):  # the limit is on the policy as it explores
        arms[f"{name}-sampled"] = stage(out / f"{name}-sampled", "eval", f"policy={out / name}", *sampled)
    return {"arms": arms, "note": "A bottle is moved, so these are not LIBERO scores."}


def flow(out: Path, seed: int) -> Result:
    """Repeat the quickstart's task with a flow head, which PPO trains through flow-SDE."""
    seeded = f"seed={seed}"
    stage(out / "demos", "demos", f"env.tasks={TASK}", "episodes=30", seeded)
    stage(out / "cloned", "sft", f"data={out / 'demos'}", "policy.head=flow_sde", "steps=2000", seeded)
    run = stage(out / "rl", "train", "recipe=quickstart_flow", f"policy={out / 'cloned'}", seeded)
    return {"arms": {"before": run["before"], "after": run["after"]}, "gain": run["gain"], "note": BASKET_MOVED}


def vlm(out: Path, seed: int) -> Result:
    """Take real pretrained weights through every command. It is too short to show any gain from RL."""
    seeded = f"seed={seed}"
    stage(out / "demos", "demos", f"env.tasks={TASK}", "episodes=3", "env.image_size=128", seeded)
    stage(out / "cloned", "sft", f"data={out / 'demos'}", *FROZEN_VLM, "steps=1500", seeded)
    adapted = [f"policy={out / 'cloned'}", "policy.freeze_backbone=false", "policy.lora=8"]
    grpo = ["algorithm.groups=1", "algorithm.group_size=3", "algorithm.epochs=1", "algorithm.microbatch_size=4"]
    budget = ["env.max_steps=32", "iterations=1", "episodes=1", "validation_episodes=1"]
    stage(out / "rl", "train", *adapted, *grpo, *budget, "reward=stage", seeded)
    return {"arms": {"after": stage(out / "scores", "eval", f"policy={out / 'rl' / 'latest'}", "episodes=3")}}


def _clone_from_few_demos(out: Path, seed: int) -> Path:
    """Clone one policy for three tasks, from three demonstrations of each."""
    stage(out / "demos", "demos", f"env.tasks={','.join(_THREE_TASKS)}", "episodes=3", f"seed={seed}")
    stage(out / "cloned", "sft", f"data={out / 'demos'}", "steps=1000", WIDE_NOISE, f"seed={seed}")
    return out / "cloned"
