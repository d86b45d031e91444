"""Run seeded commands with whichever vla-rl is importable, and note all that they give.

    python tests/released/record.py FOLDER

`stored/` beside this file is that folder as release 0.1.0 (commit e587bb2) wrote it. On one machine, two versions
that compute alike write the same `numbers.json`, byte for byte. Only released names are used here.
"""

import hashlib
import importlib
import inspect
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
from vla_rl.critics import QCritic
from vla_rl.data import read_episodes
from vla_rl.progress import PairwiseCritic
from vla_rl.types import Clip, Observation

SHORT = "env.max_steps=16 env.num_envs=2 episodes=1 validation_episodes=1"
GRPO = f"train policy=cloned {SHORT} algorithm.groups=2 algorithm.group_size=2"
PPO = f"train policy=cloned {SHORT} algorithm=ppo algorithm.episodes=3 algorithm.critic_warmup=0"
WATCHER = "reward=milestones reward.model._target_=released_watcher.Watcher reward.model.scale=20 audit=skip"
COMMANDS = {
    "demos": "demos env.tasks=libero_object/0 episodes=2 mistakes=1 env.image_size=16 env.cameras=[wrist]",
    "cloned": "sft data=demos steps=60 policy.width=16",
    "grpo": f"{GRPO} reward=stage iterations=1",
    "ppo": f"{PPO} reward=stage curriculum=failures demos=demos algorithm.imitation=1 iterations=1",
    "watched": f"{GRPO} {WATCHER} iterations=1",
    "scored": "eval policy=grpo compare=cloned greedy=false episodes=2 env.max_steps=16 env.num_envs=2",
    "q": "critic policy=cloned data=demos steps=10",
    "fitted": "progress fit data=demos steps=10",
    "curated": "progress curate data=demos model=fitted frames=8",
}
RESUMED = ("grpo", "ppo", "watched")
PUBLIC = {
    "vla_rl": "UserError Unusable",
    "vla_rl.sim.env": "LiberoEnv",
    "vla_rl.sim.gym": "GymEnv",
    "vla_rl.sim.tasks": "resolve_tasks Task",
    "vla_rl.sim.expert": "ScriptedExpert",
    "vla_rl.demos": "record_demos",
    "vla_rl.sft": "sft",
    "vla_rl.train": "train",
    "vla_rl.evaluate": "evaluate",
    "vla_rl.critic": "train_critic",
    "vla_rl.assess": "score fit bench audit curate",
    "vla_rl.rollout": "collect",
    "vla_rl.policies": "Mini",
    "vla_rl.checkpoint": "load_policy save_policy export_policy",
    "vla_rl.serve": "serve",
    "vla_rl.remote": "RemotePolicy",
    "vla_rl.deploy": "deploy",
    "vla_rl.algorithms": "GRPO PPO",
    "vla_rl.curriculum": "Curriculum",
    "vla_rl.rewards": "SuccessReward EnvReward MilestoneReward ShapedReward PairReward SelfReferencedReward",
    "vla_rl.progress": "PairwiseCritic GVL TOPReward VLAC Dopamine LatentDistance FrameCounter Constant Truth",
    "vla_rl.steering": "Steered",
    "vla_rl.critics": "QCritic",
    "vla_rl.data": "read_episodes Recording",
    "vla_rl.protocols": "Actor Policy Reward ProgressModel Critic",
    "vla_rl.types": "ActionSpec Observation Sample Score EpisodeSpec Episode Clip Example",
    "vla_rl.cli": "main",
}


def run(name, words):
    assert main([*words.split(), f"out={name}"]) == 0, words


def metrics(folder):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [{name: value for name, value in json.loads(line).items() if name != "seconds"} for line in lines]


def run_numbers(folder):
    """A run's result and metrics, and each stored tensor's norm and digest."""
    result = json.loads((Path(folder) / "result.json").read_text())
    numbers = {
        "result": {key: value for key, value in result.items() if key not in ("versions", "hardware", "seconds")}
    }
    if (Path(folder) / "metrics.jsonl").exists():
        numbers["metrics"] = metrics(folder)
    for path in sorted(Path(folder).glob("*/*.safetensors")):
        tensors = sorted(item for item in load_file(path).items() if not item[0].startswith("fitted."))  # not learned
        digest = hashlib.sha256(b"".join(tensor.tobytes() for _, tensor in tensors)).hexdigest()
        numbers[path.parent.name] = {"digest": digest, "norm": float(sum(np.linalg.norm(each) for _, each in tensors))}
    return numbers


def model_outputs():
    """What the models in the working folder give for fixed inputs, and what its data set holds."""
    rng = np.random.default_rng(0)
    episodes = read_episodes("demos")
    instruction = episodes[0].instruction
    frames = rng.integers(256, size=(3, 16, 16, 3), dtype=np.uint8)
    state = rng.normal(size=(3, 8)).astype(np.float32) / 10
    obs = Observation({"wrist": frames}, state, [instruction] * 3, rng.integers(2**62, size=(3, 2)))
    outputs = {"outcomes": [episode.success for episode in episodes]}
    for name in ("cloned", "grpo/latest", "ppo/latest"):
        policy = load_policy(name)
        outputs[name] = [policy.sample(obs, greedy).actions[:, 0].tolist() for greedy in (True, False)]
    outputs["q"] = QCritic.load("q").q(obs, rng.uniform(-0.3, 0.3, (3, 2, 8, 7))).tolist()
    outputs["fitted"] = PairwiseCritic.load("fitted").progress(Clip({"wrist": frames}), instruction).tolist()
    return outputs


def parameters(function):
    """Each argument's name, kind and default."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception's constructor is built in
        return []
    return [[each.name, each.kind.name, repr(each.default)] for each in found if not each.name.startswith("_")]


def interface():
    """The arguments of every public function, constructor and method."""
    found = {}
    for module, names in PUBLIC.items():
        for name in names.split():
            value = getattr(importlib.import_module(module), name)
            found[f"{module}:{name}"] = parameters(value)
            methods = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else []
            for member, method in methods:
                if not member.startswith("_") and (getattr(method, "__module__", None) or "").startswith("vla_rl"):
                    found[f"{module}:{name}.{member}"] = parameters(method)
    return found


def record():
    """Fill the working folder, and return the numbers."""
    numbers = {}
    for name, words in COMMANDS.items():
        run(name, words)
        numbers[name] = run_numbers(name)
    numbers["outputs"] = model_outputs()
    for name in RESUMED:
        shutil.copytree(name, "resumed")
        run("resumed", "train resume=true iterations=2")
        numbers[f"{name}, resumed"] = run_numbers("resumed")
        shutil.rmtree("resumed")
    return numbers


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    Path("numbers.json").write_text(json.dumps(record(), indent=1) + "\n")
    Path("interface.json").write_text(json.dumps(interface(), separators=(",", ":")).replace(']],"', ']],\n"') + "\n")
    for unwanted in [*Path().rglob("report.html"), *Path().rglob(".*.lock")]:
        unwanted.unlink()
