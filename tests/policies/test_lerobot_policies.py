import json
import os
import shutil

import lerobot_tiny as tiny
import numpy as np
import pytest
import torch
from contract import TEXTS, Contract, observe, tune_for_another_robot, update
from lerobot_tiny import models
from safetensors.torch import load_file, save_file

from vla_rl import UserError
from vla_rl.checkpoint import export_policy, load_policy

KINDS = ["smolvla", "pi0", "pi05"]
IMAGES = "observation.images."
SLOTS = {"cameras": ("camera1", "camera2", "camera3")}
RENAMED = {IMAGES + "image": IMAGES + "camera2", IMAGES + "image2": IMAGES + "camera1"}
VARIANTS = {
    "smolvla": ("smolvla", {}),
    "pi0": ("pi0", {"cameras": ("image2", "image"), "dataset": "lerobot/libero_goal_image"}),
    "pi05": ("pi05", {"empty_cameras": 1}),
    "smolvla with every option": (
        "smolvla",
        SLOTS
        | {"renamed": RENAMED, "empty_cameras": 1, "add_image_special_tokens": True, "prefix_length": 80}
        | {"num_vlm_layers": 4, "num_expert_layers": 2, "self_attn_every_n_layers": -1},
    ),
    "smolvla with self-attention only": ("smolvla", {"attention_mode": "self_attn"}),
    "smolvla in bfloat16": ("smolvla", {"load_vlm_weights": True}),
    "pi05 in bfloat16": ("pi05", {"dtype": torch.bfloat16}),
}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return tiny.save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, backbone):
    folders = {}

    def get(variant):
        if variant not in folders:
            kind, fields = VARIANTS[variant]
            folders[variant] = models.write_policy(tmp_path_factory.mktemp(kind), kind, backbone, **fields)
        return folders[variant]

    return get


@pytest.fixture(autouse=True)
def small(request):
    if "full_size" in request.node.name:
        yield
    else:
        with models.small_pi():
            yield


@pytest.fixture
def edited(saved, tmp_path):
    """A copy of a checkpoint, after `change` has had the contents of one of its files."""

    def edit(variant, pattern, change):
        folder = shutil.copytree(saved(variant), tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        (path,) = folder.glob(pattern)
        if path.suffix == ".json":
            change(contents := json.loads(path.read_text()))
            path.write_text(json.dumps(contents))
        else:
            change(contents := {name: tensor.clone() for name, tensor in load_file(path).items()})
            save_file(contents, path)
        return folder

    return edit


def greedy(policy):
    return policy.sample(tiny.scene(TEXTS)[1], True).actions


class TestContract(Contract):
    @pytest.fixture(params=["smolvla sde", "smolvla noise", "pi0 sde", "pi05 noise"])
    def make(self, request, saved):
        kind, flow = request.param.split()
        return lambda **settings: load_policy(saved(kind), flow=flow, **settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_actions_equal_lerobots(saved, variant):
    policy, reference = load_policy(saved(variant)), tiny.Reference(saved(variant))
    tolerance = 5e-2 if "bfloat16" in variant else 2e-5  # where rounding depends on the shapes of a batch
    np.testing.assert_allclose(greedy(policy), reference.act(*tiny.scene(TEXTS)), atol=tolerance)
    theirs = reference.policy.state_dict()
    assert all(tensor.dtype == theirs[name].dtype for name, tensor in policy.state_dict().items())


def test_frames_are_scaled_as_the_checkpoints_normalizer_says(edited):
    def scale_frames(file):
        file["steps"][-1]["config"]["norm_map"]["VISUAL"] = "MEAN_STD"

    folder = edited("smolvla", "policy_preprocessor.json", scale_frames)
    unscaled = greedy(load_policy(folder))
    (path,) = folder.glob("policy_pre*.safetensors")
    statistics = {f"{IMAGES}image.mean": torch.full((3, 1, 1), 0.4), f"{IMAGES}image.std": torch.full((3, 1, 1), 2.0)}
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | statistics, path)
    scaled = greedy(load_policy(folder))
    assert np.abs(scaled - unscaled).max() > 1e-3
    np.testing.assert_allclose(scaled, tiny.Reference(folder).act(*tiny.scene(TEXTS)), atol=2e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_imitation_is_lerobots_loss(saved, kind):
    raw, obs = tiny.scene(TEXTS)
    actions = np.random.default_rng(0).uniform(-1, 1, (2, models.SMALL_CHUNK, 7)).astype(np.float32)
    policy, reference = load_policy(saved(kind), horizon=models.SMALL_CHUNK), tiny.Reference(saved(kind))
    batch = reference.batch(raw, TEXTS, action=torch.tensor(actions))
    torch.manual_seed(1)
    theirs = reference.policy(batch, reduction="none")[0]
    torch.manual_seed(1)
    torch.testing.assert_close(
        policy.loss_on_inputs(policy.prepare_inputs(obs), actions).mean((1, 2)), theirs, atol=0, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("smolvla", {"lora": 2, "freeze_backbone": False}),
        ("pi0", {"flow": "noise", "flow_steps": 2, "horizon": 3}),
        ("pi05", {"lora": 2}),
    ],
)
def test_lerobot_plays_an_export_as_it_was_trained(saved, tmp_path, kind, settings):
    policy = load_policy(saved(kind), **settings)
    before = greedy(policy)
    update(policy, learning_rate=1e-2)
    export_policy(policy, out := tmp_path / "export")
    assert np.abs(greedy(policy) - before).max() > 1e-2
    np.testing.assert_allclose(tiny.Reference(out).act(*tiny.scene(TEXTS)), greedy(policy), atol=1e-4)
    np.testing.assert_allclose(greedy(load_policy(out)), greedy(policy), atol=1e-4)
    assert set(os.listdir(out)) == {*os.listdir(saved(kind)), "README.md"}


@pytest.mark.parametrize("variant", [*KINDS, "smolvla with every option"])
def test_all_that_is_trained_has_a_gradient_and_checkpointing_keeps_it(saved, variant):
    gradients, calls = [], []
    for checkpointing in (False, True):
        policy = load_policy(saved(variant), flow="noise", freeze_backbone=False, checkpointing=checkpointing)
        trace = policy.sample(observe(policy, [0, 1]), False).trace
        policy.repeated_layers()[0].up_proj.register_forward_hook(lambda *_, on=checkpointing: calls.append(on))
        policy.score(trace).log_prob.sum().backward()
        gradients.append({name: part.grad for name, part in policy.named_parameters() if part.requires_grad})
    assert [name for name, gradient in gradients[0].items() if gradient is None] == []
    assert calls.count(True) == 2 * calls.count(False)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_by_default_the_prefix_is_frozen_and_read_once(saved, kind):
    policy, calls = load_policy(saved(kind), flow="noise"), []
    for name, module in policy.named_modules():
        if name.endswith(("patch_embedding", "text_model.layers.0.mlp", "language_model.layers.0.mlp")):
            tower = name.endswith("patch_embedding")
            module.register_forward_hook(lambda _, __, out, tower=tower: calls.append((tower, len(out), out.grad_fn)))
    policy.candidates(observe(policy, [0]), 5)
    assert calls == [(True, 2, None), (False, 1, None)]
    trace = policy.sample(observe(policy, [0]), False).trace
    calls.clear()
    assert policy.score(trace).log_prob.requires_grad and calls == [(False, 1, None)]


@pytest.mark.parametrize(("kind", "lora"), [("smolvla", None), ("pi0", 2)])
def test_it_learns_in_bfloat16(saved, kind, lora):
    policy = load_policy(saved(kind), dtype="bfloat16", lora=lora, freeze_backbone=False)
    assert policy.prepare_inputs(observe(policy, [0]))["image_tokens"].itemsize == 2
    metrics, changes = update(policy, [1.0], learning_rate=2e-4)
    assert metrics["ratio_gap"] < 0.05 and changes[0] > 0


def test_the_names_of_published_pi_checkpoints_load_and_export(saved, edited, tmp_path):
    def publish(tensors):
        root = "model.paligemma_with_expert.paligemma."
        tensors[root + "lm_head.weight"] = tensors.pop(root + "model.language_model.embed_tokens.weight")
        for name in list(tensors):
            tensors[name[6:].replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)

    folder = edited("pi05", "model.safetensors", publish)
    policy = load_policy(folder)
    np.testing.assert_array_equal(greedy(policy), greedy(load_policy(saved("pi05"))))
    assert policy.checkpoint_parameters == sum(map(torch.numel, load_file(folder / "model.safetensors").values()))
    update(policy, learning_rate=1e-2)
    export_policy(policy, tmp_path / "export")
    np.testing.assert_allclose(tiny.Reference(tmp_path / "export").act(*tiny.scene(TEXTS)), greedy(policy), atol=1e-4)


def test_pi05_at_full_size_has_the_published_number_of_parameters(tmp_path):
    features = {"input_features": {IMAGES + "image": {"type": "VISUAL", "shape": [3, 256, 256]}}}
    features["output_features"] = {"action": {"type": "ACTION", "shape": [7]}}
    (tmp_path / "config.json").write_text(json.dumps({"type": "pi05"} | features))
    policy = load_policy(tmp_path, "meta")
    assert policy.checkpoint_parameters - 257_152 * 2048 == 3_616_757_520  # its release stores the embeddings once
    assert sum(part.numel() for part in policy.rl_parameters()) == 430_098_464
    assert "lacks policy_preprocessor.json" in policy.conventions()["open"]


def test_a_whole_chunk_is_not_played_open_loop_unasked(edited):
    folder = edited("smolvla", "config.json", lambda config: config.update(chunk_size=50, n_action_steps=50))
    assert greedy(load_policy(folder)).shape[1] == 10 and greedy(load_policy(folder, horizon=50)).shape[1] == 50


def test_unknown_cameras_need_a_mapping(saved, edited):
    variant = "smolvla with every option"
    folder = edited(variant, "policy_preprocessor.json", lambda file: file["steps"].pop(0))
    with pytest.raises(UserError, match=r"camera camera1, which the environment lacks.*policy\.cameras="):
        load_policy(folder)
    assert "camera1" in load_policy(folder, "meta").conventions()["open"]
    mapped = load_policy(folder, cameras={"camera2": "agentview", "camera1": "wrist"})
    np.testing.assert_array_equal(greedy(mapped), greedy(load_policy(saved(variant))))


def test_statistics_of_another_suite_are_refused(saved):
    policy = load_policy(saved("pi0"))
    assert policy.trained_on == {"tasks": ["libero_goal"]}
    policy.check_tasks(["libero_goal/3"])
    with pytest.raises(UserError, match="for libero_goal, not libero_10"):
        policy.check_tasks(["libero_goal/3", "libero_10/0"])
    load_policy(saved("pi0"), trust_statistics=True).check_tasks(["libero_10/0"])


def test_a_tokenizer_that_is_out_of_reach_can_be_given(saved, edited, backbone):
    def move(file):
        step = next(step for step in file["steps"] if step["registry_name"] == "tokenizer_processor")
        step["config"]["tokenizer_name"] = str(backbone / "gone" / "paligemma")

    folder = edited("pi0", "policy_preprocessor.json", move)
    with pytest.raises(UserError, match=r"gated.*policy\.tokenizer="):
        load_policy(folder)
    given = load_policy(folder, tokenizer=str(backbone))
    np.testing.assert_array_equal(greedy(given), greedy(load_policy(saved("pi0"))))


def test_remote_code_in_a_backbone_or_tokenizer_is_not_run(saved, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    folder = shutil.copytree(backbone, tmp_path / "backbone")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    hooks = {"auto_map": {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Slow", "own.Fast"]}}
    for file, more in (("config.json", {"model_type": "own"}), ("tokenizer_config.json", {"tokenizer_class": "Fast"})):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | hooks | more))
    for setting in ("backbone", "tokenizer"):
        with pytest.raises(UserError, match=f"policy.{setting}="):
            load_policy(saved("smolvla"), **{setting: str(folder)})
    assert not (tmp_path / "ran").exists()


WEIGHTS, BEFORE, BIAS = "model.safetensors", "policy_preprocessor.json", "model.action_out_proj.bias"
SCALING, UNSCALING = "policy_pre*.safetensors", "policy_post*.safetensors"
RELATIVE = {"registry_name": "relative_actions_processor", "config": {"enabled": True}}


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        (WEIGHTS, lambda file: file.pop(BIAS), "missing action_out_proj.bias"),
        (WEIGHTS, lambda file: file.update(stray=torch.ones(1)), "extra stray"),
        (WEIGHTS, lambda file: file.update({BIAS[6:]: torch.ones(10)}), "extra .*action_out_proj.bias"),
        (WEIGHTS, lambda file: file.update({BIAS: torch.ones(3)}), r"misshapen action_out_proj.bias \(\[3\]"),
        (WEIGHTS, lambda file: file[BIAS].fill_(torch.nan), "action_out_proj.bias .* not finite"),
        (SCALING, lambda file: file.pop("observation.state.std"), "no finite std for observation.state"),
        (SCALING, lambda file: file["observation.state.mean"].fill_(0.3), "shows LIBERO's arm"),
        (SCALING, lambda file: file.update({"observation.state.mean": torch.ones(6)}), "states have 6 numbers"),
        (UNSCALING, lambda file: file["action.q01"].zero_(), "never nears -1"),
        (BEFORE, lambda file: file["steps"].append({"class": "lerobot.own.Step"}), "step lerobot.own.Step"),
        (BEFORE, lambda file: file["steps"].append(RELATIVE), "step relative_actions_processor"),
        (BEFORE, lambda file: file["steps"].pop(), "lacks the step normalizer"),
        (BEFORE, lambda file: file["steps"][-1].update(state_file="../other"), r"lacks \.\./other"),
        (BEFORE, lambda file: file.update(steps=[3]), "malformed"),
        ("config.json", lambda file: file["output_features"]["action"].update(shape=[6]), "another robot"),
        ("config.json", lambda file: file.update(chunk_size="long"), "config.json .*chunk_size"),
        ("config.json", lambda file: file.update(novel=1), "config.json .*novel"),
        ("config.json", lambda file: file.update(num_expert_layers=3), "config.json .*layers"),
        ("config.json", lambda file: file.update(use_peft=True), "use_peft"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_its_cause(edited, pattern, change, message):
    with pytest.raises(UserError, match=message):
        load_policy(edited("smolvla", pattern, change))


@pytest.mark.parametrize(
    "setting",
    [
        {"horizon": 7},
        {"flow": "ode"},
        {"flow_steps": 0},
        {"cameras": ["wrist"]},
        {"backbone": "a/b"},
        {"chunk_size": 5},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(saved, setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        load_policy(saved("pi0"), **setting)


@pytest.mark.parametrize("kind", KINDS)
def test_a_base_model_is_tuned_for_another_robot(saved, kind, tmp_path):
    base = shutil.copytree(saved(kind), tmp_path / "base")
    for statistics in base.glob("policy_*.safetensors"):
        save_file({}, statistics)
    policy = tune_for_another_robot(base, tmp_path, ("front", "wrist"))
    frames = np.arange(12, dtype=np.uint8).reshape(1, 2, 2, 3)
    np.testing.assert_array_equal(policy._frames(frames).permute(0, 2, 3, 1), frames)
