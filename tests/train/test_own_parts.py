"""Parts that inherit nothing of ours, through `train`: a point on a line learns to move right."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vla_rl import UserError
from vla_rl.algorithms import GRPO, PPO
from vla_rl.checkpoint import load_policy
from vla_rl.rewards import EnvReward, ShapedReward
from vla_rl.train import train
from vla_rl.types import ActionSpec, Needs, Sample, Score

SPEC = ActionSpec("velocity", 1, 10.0, "none", 0.0, (1.0,))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("vla_rl._output.report.Report.curves", lambda *args, **kwargs: None)


class Line:
    """The `Env` protocol, and nothing more."""

    num_envs = 4
    action_spec = SPEC
    cameras = ("eye",)
    tasks = (SimpleNamespace(name="line", instruction="go right"),)
    resets_rows_alone = True
    repeats_starts = True
    knows_truth = False

    def __init__(self):
        self.x = np.zeros(4, np.float32)
        self.elapsed = np.zeros(4, int)

    def reset(self, *, seed=None, options=None):
        self.x[options["reset_mask"]] = 0
        self.elapsed[options["reset_mask"]] = 0
        return self.seen()

    def step(self, actions):
        self.x += actions[:, 0, 0]
        self.elapsed += 1
        obs, info = self.seen()
        return obs, actions[:, 0, 0], info["success"], self.elapsed >= 3, info

    def seen(self):
        info = {"success": self.x > 1, "steps": np.ones(4, int), "task": ["line"] * 4, "instruction": ["go right"] * 4}
        info["objects"] = [{"point": np.array([x, 0, 0, 1, 0, 0, 0])} for x in self.x]
        return {"state": self.x[:, None].copy(), "eye": np.zeros((4, 16, 16, 3), np.uint8)}, info

    def halt(self, rows):
        pass

    def close(self):
        pass


class Drift(torch.nn.Module):
    action_spec = SPEC
    cameras = ()
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.mean = torch.nn.Parameter(torch.zeros(()))

    def sample(self, obs, greedy):
        noise = np.array([np.random.default_rng(key).normal(size=(1, 1)) for key in obs.keys], np.float32)
        actions = self.mean.item() + (0 if greedy else 0.3) * noise
        return Sample(actions, {"actions": actions}, Drift.score(self, {"actions": actions}).log_prob.detach().numpy())

    def score(self, trace):
        normal = torch.distributions.Normal(self.mean.expand(trace["actions"].shape), 0.3)
        return Score(normal.log_prob(torch.tensor(trace["actions"])), normal.entropy())

    def rl_parameters(self):
        return self.parameters()


class Reinforce:
    def setup(self, policy, run):
        self.policy = policy
        self.optimizer = torch.optim.Adam(policy.rl_parameters(), 0.15)

    def iterate(self, source):
        (group,) = source.draw(1, 16)
        returns = np.array([rewards.sum() for _, rewards in group])
        log_probs = torch.stack([self.policy.score(episode.trace).log_prob.sum() for episode, _ in group])
        loss = -(torch.tensor(returns - returns.mean()) * log_probs).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.detach()}

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


class Ground:
    """Pays for ground gained, at a rate that it changes after each iteration."""

    model = "not a progress model"
    needs_images = False

    def __init__(self):
        self.rates = np.ones(1)

    def __call__(self, episodes):
        assert not any(episode.images for episode in episodes)
        return [self.rates[0] * np.diff(episode.objects["point"][:, 0]) for episode in episodes]

    def update(self, episodes):
        self.rates += len(episodes)
        return {"rate": self.rates[0]}

    def state_dict(self):
        return {"rates": self.rates}

    def load_state_dict(self, state):
        self.rates = state["rates"]


def run(out, policy=None, algorithm=None, reward=None, env=Line, **settings):
    settings = {"iterations": 4, "validate_every": 2, "episodes": 2, "validation_episodes": 1} | settings
    parts = {"algorithm": algorithm or Reinforce(), "reward": reward or Ground()}
    return train(policy or Drift(), env, out, **parts, **settings)


def metrics(out):
    return [json.loads(line) | {"seconds": 0} for line in (out / "metrics.jsonl").read_text().splitlines()]


def test_they_learn_save_and_resume_as_if_unbroken(tmp_path):
    whole = run(tmp_path / "whole")
    assert (whole["before"]["rate"], whole["after"]["rate"]) == (0, 1)
    run(tmp_path / "parts", iterations=2)
    assert run(tmp_path / "parts", resume=True) == whole
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["rate"] == 65
    assert load_policy(tmp_path / "parts", policy_class=Drift).mean > 1 / 3

    resources = json.loads((tmp_path / "whole" / "resources.json").read_text())
    assert (resources["device"], resources["precision"]) == ("cpu", "float32")
    assert {"simulating", "acting", "rewarding", "updating", "validating", "saving"} <= resources["seconds"].keys()
    assert min(resources["seconds"].values()) >= 0


def test_the_kl_penalty_keeps_its_starting_policy_over_a_resume(tmp_path):
    def algorithm():
        return GRPO(groups=1, learning_rate=0.02, kl_penalty=1)

    run(tmp_path / "whole", algorithm=algorithm())
    run(tmp_path / "parts", algorithm=algorithm(), iterations=2)
    run(tmp_path / "parts", load_policy(tmp_path / "parts", policy_class=Drift), algorithm(), resume=True)
    assert metrics(tmp_path / "parts") == metrics(tmp_path / "whole")
    assert metrics(tmp_path / "whole")[-1]["reference_kl"] > 0.01


def test_frames_and_features_reach_only_the_parts_that_ask(tmp_path):
    seen = {}

    class Looking(Drift):
        def features(self, obs):
            return np.c_[obs.state, obs.images["eye"].mean((1, 2))]

    class Watching(EnvReward):
        needs_images = True

        def __call__(self, episodes):
            seen["reward"] = episodes[0]
            return super().__call__(episodes)

    class Noting(PPO):
        def value_inputs(self, scored):
            seen["algorithm"] = scored.episode
            return super().value_inputs(scored)

    run(tmp_path, Looking(), Noting(episodes=1), Watching(), iterations=1)
    episode = seen["algorithm"]
    assert len(seen["reward"].images["eye"]) == len(episode.state)
    assert not episode.images
    np.testing.assert_array_equal(episode.features[:, :1], episode.state)


def test_shaping_needs_no_binding(make_episode):
    assert ShapedReward()([make_episode(False, [0, 0.5])])[0] == pytest.approx([0.495])


def test_resuming_never_starts_again_over_a_checkpoint(tmp_path):
    run(tmp_path, iterations=1)
    shutil.rmtree(tmp_path / "latest")
    trained = (tmp_path / "checkpoint" / "policy.safetensors").read_bytes()
    with pytest.raises(UserError, match="no latest/"):
        run(tmp_path, resume=True)
    assert (tmp_path / "checkpoint" / "policy.safetensors").read_bytes() == trained


def test_an_iteration_that_cannot_fit_in_memory_is_refused_at_the_start(tmp_path):
    class Endless(Line):
        step_limits = (10**12,)

    with pytest.raises(UserError, match="frames and traces may need"):
        run(tmp_path, algorithm=GRPO(), env=Endless)
    assert not (tmp_path / "latest").exists()


def without(base, member):
    members = {name: value for name, value in vars(base).items() if name not in (member, "__dict__", "__init__")}
    part = type(base.__name__, base.__bases__, members)()
    if base is Drift:
        part.mean = torch.nn.Parameter(torch.zeros(()))
    return part


def spoiled(base, member, spoil):
    """An instance whose method's answer goes through `spoil`."""
    return type(base.__name__, (base,), {member: lambda *a, **k: spoil(getattr(base, member)(*a, **k))})()


def changed(**changes):
    return lambda answer: replace(answer, **{name: change(getattr(answer, name)) for name, change in changes.items()})


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        *[("policy", without(Drift, name), f"Drift lacks `{name}") for name in ("cameras", "score", "temperature")],
        ("policy", Drift, "Drift is a class"),
        ("policy", spoiled(Drift, "sample", lambda sample: sample.actions), "must return a vla_rl.types.Sample"),
        ("policy", spoiled(Drift, "sample", changed(actions=lambda a: a.repeat(2, 2))), r"not \[B, H, A\]"),
        ("policy", spoiled(Drift, "sample", changed(actions=lambda a: a * np.nan)), "`actions` that hold NaN"),
        ("policy", spoiled(Drift, "sample", changed(log_prob=lambda a: a[:, 0])), r"`log_prob` as .* \[B, K, A\]"),
        ("policy", spoiled(Drift, "sample", changed(trace=lambda trace: {})), "must return a `trace`"),
        ("policy", spoiled(Drift, "score", changed(entropy=lambda a: a[0])), "score returned `entropy` of shape"),
        ("policy", spoiled(Drift, "score", changed(log_prob=torch.Tensor.detach)), "no gradient"),
        ("policy", spoiled(Drift, "score", changed(log_prob=lambda a: a + 1)), "differs from the `log_prob`"),
        ("policy", spoiled(Drift, "rl_parameters", lambda weights: iter(())), "at least one weight"),
        *[("algorithm", without(Reinforce, name), f"Reinforce lacks `{name}") for name in ("iterate", "state_dict")],
        ("algorithm", spoiled(Reinforce, "state_dict", lambda state: {"x": object()}), "holds a object"),
        ("algorithm", type("Cloning", (Reinforce,), {"needs": Needs(demonstrations=True)})(), "Give demos="),
        ("reward", SimpleNamespace(), "lacks `__call__"),
        ("reward", without(Ground, "load_state_dict"), "Ground lacks `load_state_dict"),
        ("env", lambda: without(Line, "step"), "Line lacks `step"),
        ("env", lambda: spoiled(Line, "reset", lambda seen: (seen[0], {})), "info with `success`"),
    ],
)
def test_a_part_that_breaks_its_protocol_is_told_how_before_training(tmp_path, part, value, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, **{part: value})
    assert not (tmp_path / "latest").exists()


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        (
            "reward",
            spoiled(Ground, "__call__", lambda each: [r[1:] for r in each]),
            "Ground.__call__ returned the shape",
        ),
        ("reward", spoiled(Ground, "__call__", lambda each: [r * np.nan for r in each]), "returned NaN"),
        ("algorithm", spoiled(Reinforce, "iterate", lambda metrics: None), "iterate must return a mapping"),
        ("algorithm", spoiled(Reinforce, "iterate", lambda metrics: {"x": [1, 2]}), "the metric `x`"),
    ],
)
def test_a_wrong_answer_in_an_iteration_is_named(tmp_path, part, value, message):
    with pytest.raises(UserError, match=message):
        run(tmp_path, **{part: value})
