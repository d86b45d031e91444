from dataclasses import replace

import numpy as np
import pytest
import torch
from contract import Contract
from scipy.stats import norm

from vla_rl import UserError, checkpoint
from vla_rl._nn.text import DEFAULT_ENCODER, embed
from vla_rl.policies import Embodiment, Mini
from vla_rl.types import ActionSpec, Observation

HEADS = ["token", "gaussian", "residual", "flow_sde", "flow_noise"]
TEXTS = ["open the drawer", "pick up the milk"]


def new_policy(head="residual"):
    torch.manual_seed(0)
    return Mini(TEXTS, image_size=32, head=head, width=32)


def observe(rows):
    rngs = [np.random.default_rng(row) for row in rows]
    images = {
        name: np.array([rng.integers(256, size=(32, 32, 3), dtype=np.uint8) for rng in rngs])
        for name in ("agentview", "wrist")
    }
    state = np.array([rng.normal(size=8) for rng in rngs], np.float32)
    return Observation(images, state, [TEXTS[row % 2] for row in rows], np.array([[row, 0] for row in rows]))


@pytest.mark.parametrize("head", HEADS)
def test_a_draw_does_not_depend_on_its_neighbours(head):
    policy = new_policy(head)
    alone, crowded = policy.sample(observe([3]), False), policy.sample(observe([0, 1, 3, 8]), False)
    np.testing.assert_allclose(alone.actions[0], crowded.actions[2], atol=1e-5)
    np.testing.assert_allclose(alone.log_prob[0], crowded.log_prob[2], atol=1e-4)


def test_every_input_matters_and_the_simulators_truth_does_not():
    policy, obs, other = new_policy(), observe([0]), observe([1])

    def changes(**fields):
        return not np.array_equal(policy.sample(replace(obs, **fields), True).actions, policy.sample(obs, True).actions)

    assert changes(state=other.state) and changes(instruction=["a sentence that it never saw"])
    assert all(changes(images=obs.images | {name: other.images[name]}) for name in obs.images)
    assert not changes(info={"privileged": np.ones((1, 8))}, keys=other.keys)


def test_gaussian_draws_have_the_stated_density():
    policy, one = new_policy("gaussian"), observe([0] * 500)
    policy.temperature, obs = 1.5, replace(one, keys=np.arange(1000).reshape(500, 2))
    mean, sample = policy.sample(obs, True).actions, policy.sample(obs, False)
    assert (sample.actions - mean).std() == pytest.approx(0.3, rel=0.02)
    np.testing.assert_allclose(sample.log_prob, norm.logpdf(sample.actions, mean, 0.3), atol=1e-4)


def test_tokens_are_drawn_as_often_as_their_probability_says():
    policy, obs = new_policy("token"), replace(observe([0] * 2000), keys=np.arange(4000).reshape(2000, 2))
    policy.temperature = 0.3
    sample = policy.sample(obs, False)
    tokens, probability = sample.trace["choice"][:, 0, 0], np.exp(sample.log_prob[:, 0, 0])
    assert probability.max() > 0.05
    np.testing.assert_allclose(np.bincount(tokens)[tokens] / 2000, probability, atol=0.03)


def test_the_text_encoder_is_pretrained():
    asked, same, other = (
        embed(DEFAULT_ENCODER, text) for text in ("pick up the mug", "grab the cup", "turn on the stove")
    )
    assert asked @ same > asked @ other + 0.15


@pytest.mark.parametrize("head", HEADS)
def test_a_checkpoint_acts_the_same_without_the_text_encoder(head, tmp_path, monkeypatch):
    policy = new_policy(head)
    checkpoint.save_policy(policy, tmp_path)
    monkeypatch.setattr("vla_rl.policies._mini.embed", None)
    np.testing.assert_array_equal(
        *(each.sample(observe([0, 1]), False).actions for each in (policy, checkpoint.load_policy(tmp_path)))
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-100],
        lambda data: data[:-100] + bytes(range(100)),
        lambda data: data.replace(b"drawer", b"drawee"),
        lambda data: b"",
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage):
    checkpoint.save_policy(new_policy(), tmp_path)
    path = tmp_path / checkpoint.FILE
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match="damaged or incomplete"):
        checkpoint.load_policy(tmp_path)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vla_rl.checkpoint._saving.FORMAT", 99)
        checkpoint.save_policy(new_policy(), tmp_path)
    with pytest.raises(UserError, match="Upgrade vla-rl"):
        checkpoint.load_policy(tmp_path)


@pytest.mark.parametrize("head", HEADS)
class TestContract(Contract):
    @pytest.fixture
    def make(self, head):
        return lambda: new_policy(head)

    @pytest.fixture
    def make_bfloat16(self, make):
        return make  # mini has float32 alone


@pytest.mark.parametrize("unit", [1, np.pi / 180], ids=["radians", "degrees"])
def test_a_joint_that_the_data_hold_still_is_read_as_finely_as_the_others(unit):
    spec = ActionSpec("joint_position", 3, 30, "none", 0, (unit,) * 3)
    states = np.array([[0.4, 0.2, 0, 0.02], [-0.4, -0.2, 0, -0.02]]) / [unit, unit, unit, 1]  # and a finger, in metres
    policy = Mini(["go"], cameras=[], state_size=4, action_spec=spec, _text_vectors=torch.ones(1, 4))
    policy.fit_scaling(states, states[:, :3])
    expected = [0.4 / unit, 0.2 / unit, 0.1 / unit, 0.02]
    assert policy.state_scaling[1].tolist() == pytest.approx(expected)
    assert Embodiment.of_data([], spec, states, states[:, :3]).state["std"] == pytest.approx(expected)
