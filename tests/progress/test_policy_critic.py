"""One checkpoint that opens as a policy and as a progress model."""

import json

import numpy as np
import pytest

from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
from vla_rl.data import read_episodes
from vla_rl.progress import PolicyCritic
from vla_rl.types import Clip


@pytest.fixture(scope="module")
def unified(demos, tmp_path_factory):
    out = tmp_path_factory.mktemp("unified")
    words = [f"data={demos}", "policy.critic=true", "policy.width=32", "steps=150", "batch_size=16"]
    assert main(["sft", *words, f"out={out}"]) == 0
    return out


def test_it_judges_an_episode_that_it_never_saw_and_its_reverse(unified, tmp_path):
    words = ["env.tasks=libero_object/0", "episodes=1", "env.image_size=32", "seed=5"]
    assert main(["demos", *words, f"out={tmp_path}"]) == 0
    (episode,) = read_episodes(tmp_path)
    frames = np.linspace(0, episode.length - 1, 12).astype(int)
    clip = Clip({camera: episode.frames(camera, frames, 32) for camera in episode.cameras})
    model = PolicyCritic(unified, "cpu")
    curve = model.progress(clip, episode.instruction)
    assert curve[-1] > 0.7 and np.corrcoef(curve, frames)[0, 1] > 0.9
    assert model.progress(clip.take(np.arange(12)[::-1]), episode.instruction)[-1] == pytest.approx(
        -curve[-1], abs=1e-5
    )
    assert model.success(clip, episode.instruction, curve) > 0.5 > model.success(clip.take([0, 3]), "", curve)


def test_it_rewards_itself_and_what_rl_saves_still_judges(unified, tmp_path):
    words = ["reward=milestones", f"reward.model=policy:{unified}", "audit=skip", "algorithm=off_policy"]
    words += ["max_episodes=8", "episodes=1", "validation_episodes=1", "env.max_steps=16"]
    assert main(["train", f"policy={unified}", *words, f"out={tmp_path}"]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["after"]["episodes"] == 1
    assert PolicyCritic(tmp_path, "cpu").cameras == load_policy(unified).cameras


def test_a_policy_that_only_acts_is_refused(cloned, demos, refusal, tmp_path):
    assert "only acts" in refusal("progress", "score", f"model=policy:{cloned}", f"data={demos}", f"out={tmp_path}")
    words = ["policy=mini", "policy.critic=true", "env=gymnasium", "env.tasks=Pendulum-v1", f"out={tmp_path}"]
    assert "learned from demonstrations" in refusal("train", *words)
