"""What every family of policies must do. A family's test class inherits from `Contract`, and supplies `make`.

`make(**settings)` returns a new policy.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vla_rl import UserError
from vla_rl.algorithms import GRPO, OffPolicy
from vla_rl.checkpoint import export_policy, load_policy, save_policy
from vla_rl.data import LeRobotWriter
from vla_rl.sft import sft
from vla_rl.types import ActionSpec, Episode, EpisodeSpec, Observation, RunInfo, ScoredEpisode

TEXTS = ["open the drawer", "pick up the black bowl between the plate and the ramekin and place it on the plate"]


def observe(policy, rows):
    """Odd rows have the longer instruction, so a batch of both is padded."""
    rngs, side = [np.random.default_rng(row) for row in rows], policy.image_size
    images = {
        name: np.array([rng.integers(256, size=(side, side, 3), dtype=np.uint8) for rng in rngs])
        for name in policy.cameras
    }
    state = np.array([0.1 * rng.normal(size=8) for rng in rngs], np.float32)
    return Observation(images, state, [TEXTS[row % 2] for row in rows], np.array([[row, 0] for row in rows]))


def episodes(policy, rows):
    """One decision each, drawn in batches of their own."""
    result = []
    for row in rows:
        sample = policy.sample(observe(policy, [row]), False)
        truth = {"state": np.zeros((2, 8)), "progress": np.zeros(2), "privileged": np.zeros((2, 8)), "images": {}}
        drawn = {"actions": sample.actions, "trace": sample.trace, "log_prob": sample.log_prob}
        steps = np.array([policy.horizon])
        result.append(Episode(EpisodeSpec(0, row), "", "", False, False, np.zeros(1), steps=steps, **truth, **drawn))
    return result


def update(policy, advantages=(1.0, -1.0), **settings):
    """Returns the metrics, and how each episode's log-probability changed."""
    algorithm = GRPO(**{"epochs": 1, "learning_rate": 1e-5, "temperature": 1.3} | settings)
    policy.prepare_training()
    algorithm.setup(policy, RunInfo())
    drawn = episodes(policy, range(len(advantages)))
    metrics = algorithm.update(drawn, [np.array([value]) for value in advantages], np.random.default_rng(0))
    with torch.no_grad():
        return metrics, [float(policy.score(each.trace).log_prob.sum() - each.log_prob.sum()) for each in drawn]


def tune_for_another_robot(source, tmp_path, cameras=("front",), **settings):
    """Clone five joint targets in degrees. Then take a step on its log-probability, store it, and return it."""
    spec = ActionSpec("joint_position", 5, 30.0, "none", 0.0, (0.0174533,) * 5)
    rng = np.random.default_rng(0)
    columns = {"action": rng.normal([40, -70, 0, 10, 90], 1, (9, 5)), "observation.state": rng.normal(50, 9, (9, 3))}
    writer = LeRobotWriter(tmp_path / "data", spec, {})
    frames = dict.fromkeys(cameras, rng.integers(256, size=(9, 24, 32, 3), dtype=np.uint8))
    writer.add(TEXTS[0], {name: values.astype(np.float32) for name, values in columns.items()}, frames)
    writer.close()
    sft(tmp_path / "data", tmp_path / "tuned", policy=source, policy_settings=settings, steps=2, batch_size=2)

    policy = load_policy(tmp_path / "tuned")
    assert (policy.action_spec, policy.cameras) == (spec, cameras)
    policy.check_tasks(["arm"])
    obs = replace(observe(policy, [0, 1]), state=np.full((2, 3), 50, np.float32))
    sample = policy.sample(obs, False)
    assert np.abs(sample.actions - [40, -70, 0, 10, 90]).max() < 10
    score = policy.score(sample.trace).log_prob
    np.testing.assert_allclose(score.detach(), sample.log_prob, atol=1e-3)
    score.sum().backward()
    torch.optim.SGD(policy.rl_parameters(), 1e-4).step()
    save_policy(policy, tmp_path / "rl")
    np.testing.assert_array_equal(*(each.sample(obs, False).actions for each in (policy, load_policy(tmp_path / "rl"))))
    with pytest.raises(UserError, match="another robot"):
        export_policy(policy, tmp_path / "exported")
    return policy


class Contract:
    @pytest.fixture
    def policy(self, make):
        return make()

    @pytest.fixture
    def make_bfloat16(self, make):
        return lambda: make(dtype="bfloat16")

    def test_at_learning_rate_zero_the_ratio_is_one(self, policy):
        metrics, changes = update(policy, learning_rate=0)
        assert metrics["ratio_gap"] < 2e-3 and metrics["clipped"] == 0 and np.abs(changes).max() < 2e-3

    def test_a_row_does_not_depend_on_its_neighbours_or_padding(self, policy):
        alone, crowded = (policy.sample(observe(policy, rows), False) for rows in ([2], [1, 2, 3]))
        assert crowded.actions.shape == (3, policy.horizon, policy.action_spec.size)
        np.testing.assert_allclose(alone.actions[0], crowded.actions[1], atol=1e-4)
        np.testing.assert_allclose(alone.log_prob[0], crowded.log_prob[1], atol=1e-3)
        np.testing.assert_allclose(policy.score(crowded.trace).log_prob.detach(), crowded.log_prob, atol=1e-3)

    def test_an_advantaged_action_becomes_likelier_and_the_result_is_stored(self, policy, tmp_path):
        obs = observe(policy, [0])
        assert update(policy, [1.0])[1][0] > 1e-4
        save_policy(policy, tmp_path)
        loaded, policy.temperature = load_policy(tmp_path), 1.0
        for field in ("actions", "log_prob"):
            np.testing.assert_array_equal(*(getattr(each.sample(obs, False), field) for each in (policy, loaded)))

    def test_it_is_edited_off_policy_and_the_result_is_stored(self, policy, tmp_path):
        obs, algorithm = observe(policy, [0]), OffPolicy(warmup=2)
        before = policy.sample(obs, True).actions
        algorithm.setup(policy, RunInfo(observation=obs))
        played = [
            [ScoredEpisode(episode, np.array([episode.spec.seed]))] for episode in episodes(algorithm.actor, [0, 1])
        ]
        algorithm.iterate(SimpleNamespace(draw=lambda count: played, rng=np.random.default_rng(0)))
        after = algorithm.actor.sample(obs, True).actions
        assert 0 < np.abs(after - before).max() <= 0.5
        save_policy(algorithm.actor, tmp_path)
        np.testing.assert_array_equal(load_policy(tmp_path).sample(obs, True).actions, after)

    def test_after_ten_updates_in_bfloat16_the_checkpoint_acts_as_the_policy_did(self, make_bfloat16, tmp_path):
        policy = make_bfloat16()
        obs = observe(policy, [0, 1])
        policy.prepare_training()
        optimizer = torch.optim.Adam(policy.rl_parameters(), 1e-5)
        trace = policy.sample(observe(policy, [0]), False).trace
        log_probs = []
        for _ in range(10):
            optimizer.zero_grad()
            log_probs.append(policy.score(trace).log_prob)
            (-log_probs[-1].sum()).backward()
            optimizer.step()
        save_policy(policy, tmp_path)
        loaded = load_policy(tmp_path)

        trained, restored = policy.sample(obs, False), loaded.sample(obs, False)
        assert not log_probs[-1].equal(log_probs[0])
        np.testing.assert_array_equal(restored.actions, trained.actions)
        np.testing.assert_array_equal(restored.log_prob, trained.log_prob)
        torch.testing.assert_close(dict(loaded.named_parameters()), dict(policy.named_parameters()), rtol=0, atol=0)

    def test_candidates_differ_and_begin_with_the_sample(self, policy):
        obs = observe(policy, [0, 1])
        chunks = policy.candidates(obs, 3)
        np.testing.assert_allclose(chunks[:, 0], policy.sample(obs, False).actions, atol=1e-4)
        assert np.ptp(chunks, axis=1).any((1, 2)).all()

    def test_the_frames_and_the_instruction_matter(self, policy):
        obs, other = observe(policy, [0]), observe(policy, [1])
        choice = policy.sample(obs, False).trace["choice"]

        @torch.no_grad()
        def score(**fields):
            sample = policy.sample(replace(obs, **fields), False)
            return policy.score(sample.trace | {"choice": choice}).log_prob.sum(1) + torch.tensor(sample.actions).sum(1)

        plain = score()
        assert not plain.equal(score(images=other.images)) and not plain.equal(score(instruction=other.instruction))

    def test_imitation_has_a_gradient(self, policy):
        policy.prepare_training()
        wanted = np.full((2, policy.horizon, policy.action_spec.size), 0.1, np.float32)
        loss = policy.loss_on_inputs(policy.prepare_inputs(observe(policy, [0, 1])), wanted, during_rl=True)
        loss.mean().backward()
        assert loss.shape == wanted.shape
        assert any(parameter.grad is not None and parameter.grad.any() for parameter in policy.rl_parameters())
