"""Progress models as rewards, through `vla-rl train`."""

import json

import pytest

from vla_rl import assess
from vla_rl.cli import main
from vla_rl.sim.env import LiberoEnv

SHORT = ["env.max_steps=16", "env.num_envs=4", "episodes=1", "validation_episodes=1", "iterations=2"]
PPO = ["algorithm=ppo", "algorithm.episodes=4", "algorithm.critic_warmup=0"]
GRPO = ["algorithm.groups=2", "algorithm.group_size=2"]


def rows(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def flaky(tmp_path, monkeypatch):
    """A user's model, and the module whose `fault(calls)` says how it fails."""
    (tmp_path / "flaky_model.py").write_text(
        "import numpy as np\n"
        "calls, fault = 0, lambda calls: 0.0\n"
        "class Flaky:\n"
        "    def progress(self, clip, instruction):\n"
        "        global calls\n"
        "        calls += 1\n"
        "        return np.abs(clip.frames / 25 - clip.frames[0] / 25).mean((1, 2, 3)) + fault(calls)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("flaky_model")
    monkeypatch.setattr(module, "calls", 0)
    return module


@pytest.mark.parametrize("words", [[*PPO, "reward=shaping"], [*PPO, "reward=pairs"], [*GRPO, "reward=milestones"]])
def test_a_users_model_trains_the_policy(cloned, flaky, tmp_path, words):
    model = ["reward.model._target_=flaky_model.Flaky", "audit=skip"]
    assert main(["train", f"policy={cloned}", *SHORT, *words, *model, f"out={tmp_path / 'rl'}"]) == 0
    last = rows(tmp_path / "rl")[-1]
    assert last["updates"] and last["return"] != 0 and last["unscored"] == 0 and flaky.calls >= 8


def test_a_model_that_fails_in_mid_run_is_never_a_silent_zero(cloned, flaky, tmp_path, monkeypatch, refusal):
    out, model = tmp_path / "rl", ["reward=milestones", "reward.model._target_=flaky_model.Flaky", "audit=skip"]
    monkeypatch.setattr(flaky, "fault", lambda calls: float("nan") if calls == 2 else 0 / (calls < 6))
    message = refusal("train", f"policy={cloned}", *SHORT, *PPO, *model, f"out={out}")
    assert "ZeroDivisionError" in message and "resume=true" in message and rows(out)[-1]["unscored"] == 1
    monkeypatch.setattr(flaky, "fault", lambda calls: float("nan"))
    assert "could not score 4 of 4" in refusal("train", "resume=true", f"out={out}")
    monkeypatch.setattr(flaky, "fault", lambda calls: 0.0)
    assert main(["train", "resume=true", f"out={out}"]) == 0 and [row["step"] for row in rows(out)] == [0, 1, 2]


def test_a_model_is_audited_before_training(cloned, tmp_path, refusal, monkeypatch):
    audit = assess.audit
    monkeypatch.setattr(assess, "audit", lambda *args, **kwargs: audit(*args, episodes=1, **kwargs))
    message = refusal(
        "train", f"policy={cloned}", *SHORT, *PPO, "reward=shaping", "reward.model=counter", f"out={tmp_path}"
    )
    assert "fails its audit" in message and "frozen clip" in message and not (tmp_path / "latest").exists()
    assert main(["train", "resume=true", "audit=warn", f"out={tmp_path}"]) == 0


def test_every_option_together_resumes_as_if_unbroken(cloned, demos, tmp_path, monkeypatch):
    placements, reset = set(), LiberoEnv.reset

    def spy(env, *, seed=None, options=None):
        placements.update(number for number in options.get("placement") or () if number < 2**48)
        return reset(env, seed=seed, options=options)

    monkeypatch.setattr(LiberoEnv, "reset", spy)
    words = [
        f"policy={cloned}",
        *SHORT,
        *PPO,
        "reward=stage",
        "curriculum=middling",
        "curriculum.starts=3",
        f"demos={demos}",
    ]
    words += [f"algorithm.{word}" for word in ("imitation=1", "value_bins=51", "gae_alpha=0.5", "cost_limit=0")]
    assert main(["train", *words, "iterations=3", f"out={tmp_path / 'whole'}"]) == 0
    assert main(["train", *words, "iterations=1", f"out={tmp_path / 'parts'}"]) == 0
    assert main(["train", "resume=true", "iterations=3", f"out={tmp_path / 'parts'}"]) == 0
    whole, parts = (rows(tmp_path / name)[-1] | {"seconds": 0} for name in ("whole", "parts"))
    assert whole == parts and "multiplier" in whole and len(placements) <= 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("reward=shaping reward.model=truth", "cannot help GRPO"),
        ("reward=milestones", "Give reward.model="),
        ("reward=milestones reward.model=counter reward.examples=x", "takes no example"),
        ("reward=srpo reward.gated=true", "Unknown key"),
        ("algorithm.imitation=1", "demos=PATH"),
        ("recipe=vla_rl reward.model=truth algorithm.value_bins=51", "cannot be clipped"),
    ],
)
def test_combinations_that_cannot_work_are_refused(cloned, tmp_path, refusal, words, message):
    assert message in refusal("train", f"policy={cloned}", *words.split(), f"out={tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
