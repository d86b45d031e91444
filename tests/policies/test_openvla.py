"""openvla_reference.npz holds what the authors' code gave on the same tiny checkpoints; see docs/openvla.md.

Its rows are the two of `tiny.scenes()` and the real observation. VARIANT has the simulator's actions, VARIANT_best the
log-probabilities of their tokens, and `pixels` every 13th of TensorFlow's cropped agent views.
"""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvla_tiny as tiny
import pytest
import torch
from contract import Contract, observe, tune_for_another_robot, update
from openvla_counts import Launches
from safetensors.torch import load_file, save_file

from vla_rl import UserError
from vla_rl.checkpoint import export_policy, load_policy
from vla_rl.policies._openvla import frames, units
from vla_rl.policies._openvla.towers import Tower
from vla_rl.types import LIBERO_ACTIONS, Observation

REFERENCE = dict(np.load(Path(__file__).with_name("openvla_reference.npz")))
SCENES = Observation(*tiny.scenes(), np.zeros((2, 2), int))
SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("openvla")
    plain = {variant: tiny.write(root / variant, variant) for variant in tiny.VARIANTS}
    return plain | {"adapter": tiny.write(root / "adapter", "rlinf", adapter=True)}


@pytest.fixture
def copy(folders, tmp_path):
    return lambda name: Path(shutil.copytree(folders[name], tmp_path / name))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def greedy(policy, obs=SCENES):
    return policy.sample(obs, True).actions


@torch.no_grad()
def check_against_reference(policy, name, obs=SCENES, rows=slice(2)):
    """Through `score` as well, which for the causal variant is another path than its cached decoding."""
    np.testing.assert_allclose(greedy(policy, obs), REFERENCE[name][rows], atol=1e-4 if name == "oft" else 1e-6)
    if name != "oft":
        inputs = policy.prepare_inputs(obs)
        tokens = policy.draw_chunks(inputs, obs.keys, 1, True).choice[:, 0]
        np.testing.assert_allclose(policy._score(inputs, tokens).log_prob, REFERENCE[f"{name}_best"][rows], atol=1e-3)


class TestContract(Contract):
    @pytest.fixture(params=tiny.VARIANTS)
    def make(self, folders, request):
        return lambda **settings: load_policy(folders[request.param], **settings)

    @pytest.fixture
    def make_bfloat16(self, make, request):
        """Each way of training is tried on one variant."""
        ways = {"openvla": {"lora": 2}, "oft": {"lora": 2}, "simplevla_rl": {"freeze_backbone": True}, "rlinf": {}}
        return lambda: make(dtype="bfloat16", **ways[request.node.callspec.params["make"]])


@pytest.mark.parametrize("name", [*tiny.VARIANTS, "adapter"])
def test_actions_equal_those_of_the_authors_code(folders, name):
    check_against_reference(load_policy(folders[name], adapter=name == "adapter"), name)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_so_they_do_on_a_real_observation(folders, data_dir, variant):
    real = np.load(data_dir / "openvla/sample_libero_spatial_observation.npz")
    images = {"agentview": real["full_image"][None, :, ::-1], "wrist": real["wrist_image"][None, :, ::-1]}
    obs = Observation(images, real["state"][None], [str(real["task_description"])], SCENES.keys[:1])
    check_against_reference(load_policy(folders[variant]), variant, obs, slice(2, 3))


@pytest.mark.parametrize("fault", ["causal", "no crop", "no mirror", "one position late", "no end token"])
def test_the_comparison_notices_a_fault(folders, fault):
    policy, obs = load_policy(folders["simplevla_rl"], crop=fault != "no crop"), SCENES
    read = policy.backbone.read
    policy.backbone.read = {
        "causal": lambda sequence, real, causal: read(sequence, real, True),
        "one position late": lambda *args: read(*args)[:, 1:],
        "no end token": lambda sequence, real, causal: read(sequence[:, :-1], real[:, :-1], causal),
    }.get(fault, read)
    if fault == "no mirror":
        obs = replace(obs, images={"agentview": obs.images["agentview"][:, :, ::-1]})
    with pytest.raises(AssertionError):
        check_against_reference(policy, "simplevla_rl", obs)


def test_frames_equal_tensorflows(folders):
    seen = load_policy(folders["openvla"]).prepare_inputs(SCENES)["frames"][:, 0, ::13, ::13].numpy()
    assert (seen != REFERENCE["pixels"]).sum() <= 1


def test_the_7b_layout_is_accounted_for_without_weights(tmp_path):
    shapes = tiny.layout((1024, 4096, 24), (1152, 4304, 27), (4096, 11008, 32), patch=14)
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG))
    index = dict.fromkeys(shapes, SHARD)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    policy = load_policy(tmp_path, "meta")
    assert len(shapes) == 982 and policy.backbone.stored_shapes == shapes
    assert policy.checkpoint_parameters == 7_541_237_184 == sum(map(math.prod, shapes.values()))
    assert policy.action_spec != LIBERO_ACTIONS
    variant, statistics = policy.conventions()["open"]
    assert "policy.variant=" in variant and "none for LIBERO" in statistics

    del index["vision_backbone.fused_featurizer.attn_pool.latent"]
    edit(tmp_path / "model.safetensors.index.json", weight_map=index)
    with pytest.raises(UserError, match=r"missing vision_backbone\.fused_featurizer\.attn_pool\.latent"):
        load_policy(tmp_path, "meta")


@pytest.mark.parametrize(
    ("timm_id", "side", "count"),  # timm 0.9.10's, without a classifier
    [
        ("vit_small_patch14_reg4_dinov2.lvd142m", 56, 21_537_792),
        ("vit_small_patch14_dinov2", 56, 21_536_640),
        ("vit_tiny_patch16_224", 48, 5_488_512),
    ],
)
def test_other_timm_ids_give_their_sizes(timm_id, side, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Tower(timm_id, side, {}).parameters()) == count


def test_tokens_have_the_published_values():
    np.testing.assert_allclose(
        units.from_tokens(np.array([255, 128, 1, 0])), [-0.99608, 0, 0.99608, 0.99608], atol=1e-5
    )
    assert units.to_tokens(np.array([-1, 0, 0.999, 1])).tolist() == [255, 128, 1, 0]


@pytest.mark.parametrize("variant", ["openvla", "oft", "rlinf"])
@torch.no_grad()
def test_the_imitation_loss_is_least_at_the_policys_own_actions(folders, variant):
    """The gripper is left out: its sign does not tell which token was drawn."""
    policy = load_policy(folders[variant])
    own = REFERENCE[variant][:2]
    loss = policy.loss_on_inputs(policy.prepare_inputs(SCENES), own).numpy()[..., :6]
    if variant == "oft":
        assert loss.max() < 1e-4
        moved = policy.loss_on_inputs(policy.prepare_inputs(SCENES), own + 0.08)[..., 0]
        np.testing.assert_allclose(moved, 0.1, atol=1e-4)  # q01 to q99 is 1.6 there
    else:
        np.testing.assert_allclose(loss, -REFERENCE[f"{variant}_best"][:2, :, :6], atol=1e-3)
    assert units.from_libero(np.array([[0.3, 1], [0.3, -1]])).tolist() == [[0.3, 0], [0.3, 1]]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("openvla", {"lora": 2}),
        ("oft", {}),
        ("oft", {"freeze_backbone": True}),
        ("simplevla_rl", {"variant": "rlinf", "crop": True}),
        ("adapter", {"adapter": True, "freeze_backbone": True}),
    ],
)
def test_an_export_acts_the_same_in_the_same_layout(folders, tmp_path, name, settings):
    policy = load_policy(folders[name], **settings)
    before = greedy(policy)
    update(policy, [1.0], learning_rate=1e-2)
    export_policy(policy, tmp_path / "out")
    after = greedy(policy)
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(greedy(load_policy(tmp_path / "out")), after, atol=1e-5)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "README.md",
        *(path.name for path in folders[name].glob("*.*")),
    }


@pytest.mark.parametrize("variant", ["oft", "openvla"])
def test_a_frozen_backbone_runs_once(folders, variant):
    policy = load_policy(folders[variant], freeze_backbone=True)
    check_against_reference(policy, variant)
    sample = policy.sample(SCENES, False)
    policy.backbone = None
    np.testing.assert_allclose(policy.score(sample.trace).log_prob.detach(), sample.log_prob, atol=1e-5)


def test_checkpointing_gives_the_same_gradients(folders):
    gradients = []
    for checkpointing in (False, True):
        policy = load_policy(folders["oft"], checkpointing=checkpointing)
        policy.score(policy.sample(observe(policy, [0]), False).trace).log_prob.sum().backward()
        gradients.append([parameter.grad for parameter in policy.rl_parameters()])
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("variant", "lora"), [("openvla", 2), ("oft", None)])
def test_it_acts_and_trains_in_bfloat16(folders, variant, lora):
    policy = load_policy(folders[variant], dtype="bfloat16", lora=lora)
    assert np.median(np.abs(greedy(policy) - REFERENCE[variant][:2])) < 0.02
    metrics, (change,) = update(policy, [1.0], learning_rate=1e-3)
    assert metrics["grad_norm"] > 0 and 0 < abs(change) < math.inf


def test_a_missing_extra_or_misshapen_tensor_is_named(copy):
    folder = copy("oft")
    tensors, head = load_file(folder / SHARD), folder / "action_head--100_checkpoint.pt"
    tensors["vision_backbone.featurizer.blocks.0.norm1.weight"] = torch.zeros(5)
    tensors["stray"] = tensors.pop("projector.fc2.bias")
    torch.save({key: value for key, value in torch.load(head).items() if not key.endswith("fc2.bias")}, head)
    for device in ("cpu", "meta"):
        with pytest.raises(UserError, match=r"action_head--100.*missing model\.fc2\.bias"):
            load_policy(folder, device)
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / SHARD)
    faults = r"missing projector\.fc2\.bias; extra stray; misshapen \S+0\.norm1\.weight \(\[5\], not \[32\]\)\."
    with pytest.raises(UserError, match=faults):
        load_policy(folder)


def test_side_files_must_be_whole_and_hold_only_tensors(copy):
    folder = copy("oft")
    (folder / "proprio_projector--100_checkpoint.pt").unlink()
    with pytest.raises(UserError, match="lacks proprio_projector"):
        load_policy(folder)
    assert greedy(load_policy(folder, cameras=["wrist"])).shape == (2, 8, 7)

    class Trap:
        def __reduce__(self):
            return Path.touch, (folder / "sprung",)

    torch.save({"model.fc1.weight": Trap()}, folder / "action_head--100_checkpoint.pt")
    with pytest.raises(UserError, match="more than tensors"):
        load_policy(folder, cameras=["wrist"])
    assert not (folder / "sprung").exists()
    (folder / "vision_backbone--100_checkpoint.pt").touch()
    with pytest.raises(UserError, match="FiLM"):
        load_policy(folder)


def test_an_ambiguous_variant_is_refused(copy):
    folder = copy("simplevla_rl")
    (folder / "modeling_prismatic.py").write_text("NUM_ACTIONS_CHUNK")
    with pytest.raises(UserError, match=r"policy\.variant="):
        load_policy(folder)
    check_against_reference(load_policy(folder, variant="rlinf"), "rlinf")
    (folder / "modeling_prismatic.py").unlink()
    edit(folder / "config.json", auto_map={"Auto": "openvla/openvla-7b--modeling_prismatic.OpenVLAForActionPrediction"})
    assert load_policy(folder, "meta").resolved_settings["variant"] == "openvla"


def test_statistics_of_another_suite_or_robot_are_refused(copy):
    folder = copy("openvla")
    policy = load_policy(folder)
    policy.check_tasks(["libero_object/3"])
    assert policy.trained_on == {"tasks": ["libero_object"]}
    with pytest.raises(UserError, match=r"not for libero_goal.*policy\.statistics=libero_object_no_noops"):
        policy.check_tasks(["libero_object/3", "libero_goal/3"])
    load_policy(folder, statistics="libero_object").check_tasks(["libero_goal/3"])

    bridge = load_policy(folder, statistics="bridge_orig", crop=True)
    with pytest.raises(UserError, match="bridge_orig"):
        bridge.action_spec.check(LIBERO_ACTIONS)
    unmirrored = greedy(bridge, replace(SCENES, images={"agentview": SCENES.images["agentview"][:, :, ::-1]}))
    np.testing.assert_allclose(unmirrored[..., :6], REFERENCE["openvla"][:2, :, :6], atol=1e-6)
    assert (np.abs(unmirrored[..., 6]) < 1).all()

    edit(folder / "dataset_statistics.json", libero_130_no_noops_trajall=tiny.STATISTICS)
    with pytest.raises(UserError, match="2 sets of statistics"):
        load_policy(folder)
    assert len(load_policy(folder, statistics="libero_130_no_noops_trajall").trained_on["tasks"]) == 5


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("adapter", {}, r"policy\.adapter=true"),
        ("rlinf", {"adapter": True}, "lacks lora_adapter/"),
        ("rlinf", {"variant": "oft"}, "lacks action_head"),
        ("rlinf", {"variant": "RLinf"}, "Did you mean rlinf"),
        ("rlinf", {"statistics": "bridge_orig"}, r"policy\.libero=true"),
        ("openvla", {"statistics": ["x"]}, r"policy\.statistics must be a name"),
        ("openvla", {"statistics": "x"}, r"Unknown policy\.statistics"),
        ("openvla", {"cameras": ["agentview", "wrist"]}, "one camera"),
        ("openvla", {"crop": "yes"}, "true or false"),
    ],
)
def test_bad_settings_are_refused(folders, name, settings, message):
    with pytest.raises(UserError, match=message):
        load_policy(folders[name], **settings)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"timm_model_ids": ["resnet18", "resnet18"]}, "resnet18"),
        ("config.json", {"text_config": {"hidden_size": "wide"}}, r"config\.json.*not usable"),
        ("config.json", {"norm_stats": [1]}, "norm_stats"),
        ("dataset_statistics.json", {"libero_object_no_noops": {"action": {"q01": [0]}}}, "no usable q01 and q99"),
        ("dataset_statistics.json", {"libero_object_no_noops": {"action": {"q01": [0], "q99": [1]}}}, "1 numbers"),
        ("preprocessor_config.json", {"tvf_normalize_params": [3]}, "two towers' means"),
        ("tokenizer.json", {"model": 3}, r"tokenizer\.json is damaged"),
    ],
)
def test_malformed_files_are_refused(copy, file, changes, message):
    folder = copy("openvla")
    edit(folder / file, **changes)
    with pytest.raises(UserError, match=message):
        load_policy(folder)


def test_bad_observations_are_refused(folders):
    policy = load_policy(folders["oft"])
    for fields, message in [
        ({"images": {"agentview": SCENES.images["agentview"]}}, "camera wrist"),
        ({"state": SCENES.state[:, :7]}, "state of 8"),
        ({"instruction": ["go " * 200] * 2}, "Shorten"),
    ]:
        with pytest.raises(UserError, match=message):
            greedy(policy, replace(SCENES, **fields))


def test_settings_under_a_familys_name_apply_to_that_family_alone(folders):
    sections = {"openvla": {"lora": 2, "checkpointing": True}, "lerobot": {"horizon": 10}}
    settings = load_policy(folders["rlinf"], "meta", **sections, lora=4).config["settings"]
    assert (settings["lora"], settings["checkpointing"], "horizon" in settings) == (4, True, False)


@pytest.mark.parametrize(("lora", "rate"), [(32, 1e-4), (None, 5e-6)])
def test_the_default_learning_rates_are_the_published_ones(folders, lora, rate):
    """RLinf's maniskill_grpo_openvlaoft.yaml, and SimpleVLA-RL's run_openvla_oft_rl_libero.sh."""
    assert load_policy(folders["rlinf"], "meta", lora=lora).rl_learning_rate == rate


@pytest.mark.parametrize("variant", ["openvla", "oft"])
def test_a_trace_keeps_the_features_that_no_draw_changes(folders, variant):
    policy = load_policy(folders[variant])
    features = policy.features(SCENES)
    assert features.shape == (2, tiny.WIDTH) and np.ptp(features, axis=0).all()
    np.testing.assert_allclose(policy.sample(SCENES, False).trace["features"], features, atol=1e-4)


def test_only_jpegs_codec_prepares_frames_on_the_host():
    """The meta device holds no values, so any other work on the host would fail or show."""
    images = np.zeros((3, 256, 256, 3), np.uint8)
    counts = []
    for batch in (images[:1], images[:1], images):  # the first call makes the tables
        with Launches() as counter:
            prepared = frames.prepare(batch, torch.device("meta"), mirror=True, through_jpeg=True, crop=True)
        counts.append(counter.count)
    assert prepared.is_meta and prepared.shape == (3, 224, 224, 3)
    assert counts[1] == counts[2]


@pytest.mark.parametrize(
    ("settings", "cameras"),
    [
        ({}, ("front",)),
        ({"variant": "oft", "lora": 2}, ("front", "wrist")),
        ({"variant": "oft", "freeze_backbone": True}, ("front",)),
    ],
    ids=["tokens", "a new head", "a new head alone"],
)
def test_it_is_tuned_for_another_robot(tmp_path, settings, cameras):
    policy = tune_for_another_robot(tiny.write(tmp_path / "base", "openvla"), tmp_path, cameras, **settings)
    assert (policy.proprio_projector is not None) == ("lora" in settings)
    assert "mirrored" not in policy.conventions()["frames"]
