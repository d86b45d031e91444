"""Adapters that launch few kernels give what peft's own layers give."""

import copy

import numpy as np
import openvla_counts as counts
import openvla_tiny as tiny
import pytest
import torch
from contract import observe

from vla_rl.checkpoint import load_policy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("oft"), "oft")


def change_adapters(policy, size=0.05):
    torch.manual_seed(0)
    for name, weight in policy.named_parameters():
        if ".lora_" in name:
            weight.data += size * torch.randn_like(weight)


def with_pefts_layers(policy):
    from peft.tuners import lora

    twin = copy.deepcopy(policy)
    for module in twin.modules():
        if isinstance(module, lora.Linear):
            module.__class__ = lora.Linear
    return twin


def test_acting_scoring_and_gradients_equal_pefts_as_the_adapters_change(folder):
    policy = load_policy(folder, lora=3, checkpointing=True)
    obs = observe(policy, [0, 1])
    with torch.inference_mode():
        untrained = policy.sample(obs, False)
    change_adapters(policy)
    sample = policy.sample(obs, False)
    assert np.abs(sample.actions - untrained.actions).max() > 0.01

    reference = with_pefts_layers(policy)
    gradients = []
    for each in (policy, reference):
        log_prob = each.score(sample.trace).log_prob
        np.testing.assert_allclose(log_prob.detach(), sample.log_prob, atol=2e-3)
        log_prob.sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in each.rl_parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


def test_packing_keeps_the_weights_once_and_follows_a_cast(folder):
    policy = load_policy(folder, lora=3)
    change_adapters(policy)
    before = copy.deepcopy(policy.state_dict())
    obs = observe(policy, [0])
    policy.sample(obs, True)
    torch.testing.assert_close(policy.state_dict(), before, rtol=0, atol=0)
    attention = policy.backbone.llama.layers[0].self_attn
    assert attention.k_proj.weight.data_ptr() == attention.q_proj.weight.data_ptr() + attention.q_proj.weight.nbytes

    policy.bfloat16()
    np.testing.assert_array_equal(policy.sample(obs, True).actions, copy.deepcopy(policy).sample(obs, True).actions)


def test_at_the_real_depth_lora_acts_with_at_most_a_fifth_more_launches(tmp_path):
    """Of the variants, this one has the least other work."""
    folder = tiny.write(tmp_path, "rlinf", depths=counts.DEPTHS)
    assert counts.launches(folder, lora=32) <= 1.2 * counts.launches(folder)
