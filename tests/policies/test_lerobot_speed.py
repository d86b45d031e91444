"""What makes the flow policies fast on a GPU changes none of their results."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from contract import observe
from lerobot_tiny import models
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from vla_rl.checkpoint import load_policy
from vla_rl.policies._lerobot import graphs

aten = torch.ops.aten
RECIPE = Path(__file__).parents[2] / "configs/recipe/one_gpu.yaml"
RELEASED_LAUNCHES = 46_087  # for each decision, and so for each action: `launches` at commit e587bb2, under its one_gpu


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    with models.small_pi():
        yield {kind: models.write_checkpoint(tmp_path_factory.mktemp(kind), kind, full=False) for kind in models.KINDS}


class Operations(TorchDispatchMode):
    """Records each of torch's operations, with its arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.calls.append((operation, args, kwargs or {}, result))
        return result


def launches(policy, rows=2):
    """The operations of one decision in training that would each launch a kernel: all but views and allocations."""
    policy.prepare_training()
    with Operations() as recorded:
        policy.sample(observe(policy, range(rows)), False)
    free = (aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
    return sum(not operation.is_view and operation.overloadpacket not in free for operation, *_ in recorded.calls)


def write_deep_smolvla(folder):
    """As deep as smolvla_libero, with as many denoising steps, but narrow."""
    backbone = models.write_backbone(folder / "backbone")
    config = json.loads((backbone / "config.json").read_text())
    config["vision_config"]["num_hidden_layers"] = 12
    (backbone / "config.json").write_text(json.dumps(config))
    return models.write_policy(folder / "policy", "smolvla", backbone, **models.SMOLVLA_LIBERO)


def test_smolvla_under_one_gpu_needs_a_third_of_the_launches_even_for_each_decision(tmp_path):
    policy = load_policy(write_deep_smolvla(tmp_path), **yaml.safe_load(RECIPE.read_text())["policy_settings"])
    assert policy.resolved_settings["flow_steps"] == 10
    count = launches(policy)
    print(f"{count} launches a decision, and {count / policy.horizon:.0f} an action")
    assert count <= RELEASED_LAUNCHES / 3


class ReplayingRecorder:
    """A CUDA graph's rules on a CPU: a replay repeats recorded operations on recorded memory, and runs no Python."""

    def __init__(self, device):
        pass

    def record(self, work):
        with Operations() as recorded:
            outputs = work()
        calls = tree_map(lambda value: value.detach() if torch.is_tensor(value) else value, recorded.calls)
        forbidden = {aten._local_scalar_dense, aten.nonzero, aten.lift_fresh}  # reading a value, or copying from a list
        assert not forbidden & {operation.overloadpacket for operation, *_ in calls}

        def replay():
            for operation, args, kwargs, result in calls:
                if operation.is_view or operation.overloadpacket is aten._unsafe_view:
                    continue
                with torch.autocast("cpu", enabled=False):
                    fresh = operation(*args, **kwargs)
                for target, source in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    target.copy_(source)

        return graphs.Graph(replay, outputs)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setitem(graphs.RECORDERS, "cpu", ReplayingRecorder)
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture
def captures(device, monkeypatch):
    """A list that gains an item with each capture."""
    recorder = graphs.RECORDERS[device]
    record = recorder.record
    made = []

    def counted(self, work):
        made.append(None)
        return record(self, work)

    monkeypatch.setattr(recorder, "record", counted)
    return made


def assert_same_draws(graphed, eager, rows, greedy=False):
    ours = graphed.sample(observe(graphed, rows), greedy)
    theirs = eager.sample(observe(eager, rows), greedy)
    np.testing.assert_allclose(ours.actions, theirs.actions, atol=1e-4)
    if not greedy:
        np.testing.assert_allclose(ours.log_prob, theirs.log_prob, atol=1e-3)
        np.testing.assert_allclose(ours.trace["choice"], theirs.trace["choice"], atol=1e-4)
    return ours.actions


@torch.no_grad()
def nudge(*policies):
    for policy in policies:
        for parameter in policy.rl_parameters():
            parameter += 0.01


@pytest.mark.parametrize(
    ("kind", "settings"), [("smolvla", {"lora": 2}), ("pi0", {"flow": "noise"}), ("pi05", {"checkpointing": True})]
)
def test_the_graphed_loop_equals_the_eager_one(checkpoints, device, captures, kind, settings):
    graphed = load_policy(checkpoints[kind], device, **settings)
    eager = load_policy(checkpoints[kind], device, cuda_graphs=False, **settings)
    eager.load_state_dict(graphed.state_dict())
    for rows in ([0, 1, 2, 3], [4, 6, 8], [5]):  # other rows, and other lengths of text
        before = assert_same_draws(graphed, eager, rows)
    assert len(captures) == 2

    nudge(graphed, eager)
    assert np.abs(assert_same_draws(graphed, eager, [5]) - before).max() > 1e-3
    assert len(captures) == 2

    assert_same_draws(graphed, eager, [5], greedy=True)
    graphed.temperature = eager.temperature = 1.5
    assert_same_draws(graphed, eager, [5])
    obs = observe(graphed, [0, 1])
    np.testing.assert_allclose(graphed.candidates(obs, 3), eager.candidates(obs, 3), atol=1e-4)

    for policy in (graphed, eager):  # weights move, as when training begins
        for parameter in policy.rl_parameters():
            parameter.data = parameter.data - 0.02
    assert_same_draws(graphed, eager, [5])


def test_a_copy_and_other_threads_get_their_own_results(checkpoints, device, captures):
    graphed = load_policy(checkpoints["smolvla"], device)
    eager = load_policy(checkpoints["smolvla"], device, cuda_graphs=False)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda row: assert_same_draws(graphed, eager, [row]), range(6)))
    assert len(captures) == 1

    graphed_copy = copy.deepcopy(graphed)
    eager_copy = copy.deepcopy(eager)
    nudge(graphed_copy, eager_copy)
    change = assert_same_draws(graphed_copy, eager_copy, [0]) - assert_same_draws(graphed, eager, [0])
    assert np.abs(change).max() > 1e-3


def test_a_graph_reads_the_weights_that_mixed_precision_trains(checkpoints, device):
    graphed = load_policy(checkpoints["smolvla"], device, dtype="bfloat16")
    eager = load_policy(checkpoints["smolvla"], device, dtype="bfloat16", cuda_graphs=False)
    assert_same_draws(graphed, eager, [0])
    for policy in (graphed, eager):
        policy.prepare_training()
    before = assert_same_draws(graphed, eager, [0])
    nudge(graphed, eager)
    assert np.abs(assert_same_draws(graphed, eager, [0]) - before).max() > 1e-2


def test_if_captures_keep_failing_it_says_so_and_acts_without(checkpoints, device, monkeypatch):
    def fail(self, work):
        raise graphs.CaptureError("interrupted")

    monkeypatch.setattr(graphs.RECORDERS[device], "record", fail)
    graphed = load_policy(checkpoints["pi0"], device)
    eager = load_policy(checkpoints["pi0"], device, cuda_graphs=False)
    with pytest.warns(UserWarning, match="without CUDA graphs.*interrupted") as warnings:
        for row in range(5):
            assert_same_draws(graphed, eager, [row])
    assert len(warnings) == 1


def language_model_rows(policy):
    """A list that gains the number of rows with each pass of the language model."""
    passes = []
    for name, module in policy.named_modules():
        if name.endswith(("text_model.layers.0.mlp", "language_model.layers.0.mlp")):
            module.register_forward_hook(lambda _, inputs, output: passes.append(len(output)))
    return passes


def score_and_gradients(policy, trace):
    policy.zero_grad()
    log_prob = policy.score(trace).log_prob
    log_prob.sum().backward()
    return log_prob, [parameter.grad for parameter in policy.rl_parameters()]


@pytest.mark.parametrize("kind", models.KINDS)
def test_an_update_reuses_the_prefixes_from_acting(checkpoints, kind):
    policy = load_policy(checkpoints[kind])
    uncached = load_policy(checkpoints[kind], prefix_cache_gb=0)
    for each in (policy, uncached):
        each.prepare_training()
    traces = [policy.sample(observe(policy, rows), False).trace for rows in ([0, 2], [1, 3])]
    traces.append(uncached.sample(observe(policy, [4]), False).trace)
    joined = {name: np.concatenate([trace[name] for trace in traces]) for name in traces[0]}
    passes = language_model_rows(policy)
    for rows, computed in (([3, 0, 2], []), ([1, 4, 0], [1])):
        passes.clear()
        trace = {name: values[rows] for name, values in joined.items()}
        cached_results = score_and_gradients(policy, trace)
        torch.testing.assert_close(cached_results, score_and_gradients(uncached, trace), atol=1e-3, rtol=1e-3)
        assert passes == computed


def test_the_cache_keeps_to_its_size_and_to_the_weights_that_filled_it(checkpoints):
    tokens = 2 * 4 + 1 + 48  # of the images, the state and the text
    prefix_bytes = 2 * 2 * tokens * 16 * 4  # two layers' keys and values, of 16 numbers a token, in float32
    policy = load_policy(checkpoints["smolvla"], prefix_cache_gb=3.5 * prefix_bytes / 1e9)
    policy.prepare_training()
    trace = policy.sample(observe(policy, range(5)), False).trace
    policy.sample(observe(policy, [5]), False)
    passes = language_model_rows(policy)
    before = policy.score(trace).log_prob
    assert passes == [3]

    with torch.no_grad():
        policy.model.state_proj.bias += 1
    after = policy.score(trace).log_prob
    assert passes == [3, 5] and (after != before).flatten(1).any(1).all()


def test_a_prefix_that_is_trained_is_not_cached(checkpoints):
    policy = load_policy(checkpoints["smolvla"], freeze_backbone=False)
    policy.prepare_training()
    policy.score(policy.sample(observe(policy, [0]), False).trace).log_prob.sum().backward()
    assert policy.model.state_proj.weight.grad.any()
