"""A user's own class saves and loads, and a checkpoint never decides what is imported."""

import copy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from vla_rl import UserError, checkpoint
from vla_rl._nn import storage
from vla_rl.checkpoint import load_policy, new_policy, save_policy
from vla_rl.policies import Mini
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample


class Tied(nn.Module):
    action_spec = LIBERO_ACTIONS
    cameras = ()

    def __init__(self, width, gain=1.0):
        super().__init__()
        self.gain = gain
        self.first = nn.Linear(8, width)
        self.second = nn.Linear(8, width)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(width)
        self.out = nn.Linear(width, 7)

    @torch.no_grad()
    def sample(self, obs, greedy):
        state = torch.from_numpy(obs.state)
        return Sample(self.gain * self.out(self.norm(self.first(state) + self.second(state)))[:, None].numpy())


class Slower(Mini):
    def sample(self, obs, greedy):
        return Sample(super().sample(obs, greedy).actions / 2)


class Biased(Mini):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.bias = nn.Parameter(torch.randn(7))

    def sample(self, obs, greedy):
        return Sample(super().sample(obs, greedy).actions + self.bias.detach().numpy())


def act(policy):
    state = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)
    return policy.sample(Observation({}, state, ["lift"] * 2, np.zeros((2, 2), int)), True).actions


def small(cls):
    return cls(["lift"], cameras=(), width=8, _text_vectors=torch.randn(1, 4))


def header_of(folder):
    return checkpoint.read(folder / checkpoint.FILE)[0]


def edit_header(folder, **changes):
    header, tensors = checkpoint.read(folder / checkpoint.FILE)
    storage.write(folder / checkpoint.FILE, header | changes, dict(tensors))


def test_a_module_returns_with_its_weights_arguments_and_scene(tmp_path):
    policy = new_policy(Tied, seed=3, width=5, gain=2.0)
    np.testing.assert_array_equal(act(policy), act(new_policy(Tied, seed=3, width=5, gain=2.0)))
    assert not np.array_equal(act(policy), act(new_policy(Tied, width=5, gain=2.0)))
    policy.norm.running_mean += 1
    policy.trained_on = {"tasks": ["libero_object/0"]}
    save_policy(copy.deepcopy(policy), tmp_path)

    loaded = load_policy(tmp_path, policy_class=Tied)
    np.testing.assert_array_equal(act(loaded), act(policy))
    assert loaded.trained_on == policy.trained_on
    assert loaded.second.weight is loaded.first.weight
    np.testing.assert_array_equal(act(load_policy(tmp_path, policy_class=Tied, gain=1.0)), act(policy) / 2)
    with pytest.raises(UserError, match=r"do not fit Tied: misshapen .*first\.\w+ \(\[5"):
        load_policy(tmp_path, policy_class=Tied, width=6)


def test_an_instance_that_the_user_built_needs_its_arguments_again(tmp_path):
    policy = Tied(5).eval()
    save_policy(policy, tmp_path)
    with pytest.raises(UserError, match=r"policy\.width=VALUE"):
        load_policy(tmp_path, policy_class=Tied)
    np.testing.assert_array_equal(act(load_policy(tmp_path, policy_class=Tied, width=5)), act(policy))


def test_a_class_that_the_caller_did_not_name_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Policy: ...")
    monkeypatch.syspath_prepend(tmp_path)
    save_policy(new_policy(Tied, width=5), tmp_path)
    edit_header(tmp_path, **{"class": "planted.Policy"})
    with pytest.raises(UserError, match=r"policy\._target_=planted\.Policy, or in Python policy_class=Policy"):
        load_policy(tmp_path)
    assert "planted" not in sys.modules


def test_a_subclass_of_mini_opens_unaided_only_if_it_adds_no_tensors(tmp_path, capsys):
    slower = small(Slower)
    save_policy(slower, tmp_path)
    np.testing.assert_array_equal(act(load_policy(tmp_path, policy_class=Slower)), act(slower))
    assert "Warning" not in capsys.readouterr().err
    np.testing.assert_array_equal(act(load_policy(tmp_path)), 2 * act(slower))
    assert "opens as a plain Mini" in capsys.readouterr().err

    biased = small(Biased)
    save_policy(biased, tmp_path)
    np.testing.assert_array_equal(act(load_policy(tmp_path, policy_class=Biased)), act(biased))
    with pytest.raises(UserError, match=r"policy\._target_=\S*Biased"):
        load_policy(tmp_path)


@pytest.mark.parametrize(("cls", "version"), [(Mini, 1), (Slower, 2)])
def test_only_a_users_class_needs_the_second_format(tmp_path, cls, version):
    save_policy(small(cls), tmp_path)
    assert header_of(tmp_path)["format"] == version


@pytest.mark.parametrize(
    "changes",
    [
        {"shards": ["../elsewhere/0.safetensors"]},
        {"policy": "os.system"},
        {"policy": ["mini"]},
        {"policy": "openvla"},
        {"config": {}},
        {"class": "a.B; echo"},
        {"trained_on": {"shift": {"_target_": "builtins.print"}}},
    ],
)
def test_a_header_chooses_no_code_and_no_other_file(tmp_path, changes):
    save_policy(small(Mini), tmp_path)
    edit_header(tmp_path, **changes)
    with pytest.raises(UserError, match="Use another"):
        load_policy(tmp_path)


def test_a_task_that_would_import_a_module_is_not_offered_as_a_default(tmp_path):
    policy = small(Mini)
    policy.trained_on = {"tasks": ["planted:Env-v0"], "perturb": []}
    save_policy(policy, tmp_path)
    assert load_policy(tmp_path).trained_on == {"perturb": []}


@pytest.mark.parametrize(
    ("cls", "arguments", "words"),
    [
        (dict, {}, "subclass of torch.nn.Module"),
        (Tied, {"widht": 5}, "Did you mean policy.width"),
        (Tied, {"width": nn.ReLU()}, "cannot store policy.width"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_at_once(cls, arguments, words):
    with pytest.raises(UserError, match=words):
        new_policy(cls, **arguments)


def test_a_model_card_is_valid_and_never_replaces_the_users_own(tmp_path):
    from huggingface_hub import ModelCard

    save_policy(new_policy(Tied, width=5), tmp_path)
    card = ModelCard((tmp_path / "README.md").read_text())
    assert card.data.library_name == "vla-rl"
    assert f"policy._target_={Tied.__module__}.Tied" in card.text
    (tmp_path / "README.md").write_text("Mine.")
    save_policy(new_policy(Tied, width=5), tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine."


def test_a_run_writes_its_frozen_weights_only_when_they_change(tmp_path, monkeypatch):
    monkeypatch.setattr("vla_rl.checkpoint._file.FROZEN_BYTES", 1)
    policy = new_policy(Tied, width=5)
    policy.first.requires_grad_(False)

    def save():
        checkpoint.write(policy, tmp_path, {"moment": torch.ones(2)}, {})
        np.testing.assert_array_equal(act(load_policy(tmp_path, policy_class=Tied)), act(policy))
        (shard,) = tmp_path.glob("shards-*/*")
        assert set(load_file(shard)) == {"first.weight", "first.bias", "second.weight"}
        assert "first.weight" not in load_file(tmp_path / checkpoint.FILE)
        return shard, shard.stat().st_ino

    first = save()
    policy.out.weight.data += 1
    assert save() == first
    policy.first.bias.data += 1
    assert save() != first


def test_inspect_describes_a_users_class(tmp_path):
    from vla_rl.cli._inspect import inspect

    save_policy(new_policy(Tied, width=5), tmp_path)
    assert checkpoint.saved_class(tmp_path).endswith(".Tied")
    result = inspect(str(tmp_path), {"policy_class": Tied}, None, 8)
    assert (result["family"], result["checkpoint_parameters"]) == ("custom", 45 + 5 + 10 + 42)
