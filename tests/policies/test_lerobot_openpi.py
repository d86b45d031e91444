"""pi0 and pi0.5 in openpi's PyTorch layout, against openpi's LIBERO conventions written out with NumPy and PIL."""

import json
import os
import shutil

import lerobot_tiny as tiny
import numpy as np
import pytest
import sentencepiece
import torch
from contract import TEXTS, update
from lerobot_tiny import models
from PIL import Image
from safetensors.torch import load_file, save_file

from vla_rl import UserError
from vla_rl.checkpoint import export_policy, load_policy, save_policy

CONVERTED = "assets/physical-intelligence/libero/norm_stats.json"
PUBLISHED = "physical-intelligence/libero/norm_stats.json"  # where RLinf reads them
CHUNK = 10
PROMPTS = [" open_the\ndrawer ", TEXTS[1]]


@pytest.fixture(scope="module", autouse=True)
def small():
    with models.small_pi():
        yield


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return models.write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """A SentencePiece file with as many tokens as the small models have."""
    path = tmp_path_factory.mktemp("tokenizer") / "paligemma_tokenizer.model"
    text = " ".join(TEXTS) + " Task: State, Action; -0123456789"
    spare = len(models.VOCABULARY) - len(set(text)) - 4
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]),
            model_writer=file,
            model_type="char",
            vocab_size=len(models.VOCABULARY),
            user_defined_symbols=["\n", *(f"<unused{index}>" for index in range(spare))],
            normalization_rule_name="identity",
            character_coverage=1.0,
            minloglevel=2,
        )
    return str(path)


def norm_stats(subtract_pose):
    libero = models.libero_statistics()
    state, actions = ({key: values[key].numpy() for key in ("mean", "std", "q01", "q99")} for values in libero.values())
    if subtract_pose:
        for key in ("mean", "q01", "q99"):
            actions[key][:6] -= state["mean"][:6]
    features = {"state": state, "actions": actions}
    return {name: {key: values.tolist() for key, values in each.items()} for name, each in features.items()}


def write_statistics(path, statistics):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"norm_stats": statistics}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory, backbone):
    """For each kind: a folder in openpi's layout, and lerobot's network with the same weights.

    pi0 is as the converter writes it. pi0.5 is as RLinf trains it: with no config.json, and with a value head.
    """
    result = {}
    for kind in ("pi0", "pi05"):
        shapes = {"image_resolution": (224, 224), "chunk_size": CHUNK, "max_state_dim": 32, "max_action_dim": 32}
        native = models.write_policy(tmp_path_factory.mktemp(kind), kind, backbone, **shapes)
        tensors = {
            name.removeprefix("model.").replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
            for name, tensor in load_file(native / "model.safetensors").items()
        }
        root = "paligemma_with_expert.paligemma."
        tensors[root + "lm_head.weight"] = tensors.pop(root + "model.language_model.embed_tokens.weight")
        folder = tmp_path_factory.mktemp("openpi")
        if kind == "pi0":
            variants = {"paligemma_variant": "gemma_2b", "action_expert_variant": "gemma_300m"}
            config = {"action_dim": 32, "action_horizon": CHUNK, **variants, "precision": "float32"}
            (folder / "config.json").write_text(json.dumps(config))
            write_statistics(folder / CONVERTED, norm_stats(subtract_pose=True))
        else:
            tensors["value_head.mlp.0.weight"] = torch.ones(3, 16)
            write_statistics(folder / PUBLISHED, norm_stats(subtract_pose=False))
        save_file(tensors, folder / "model.safetensors")
        result[kind] = folder, tiny.Reference(native).policy.model
    return result


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of the pi0 checkpoint."""
    return shutil.copytree(saved["pi0"][0], tmp_path / "copy")


def openpi_inputs(kind, raw, obs, tokenizer, state_in_prompt=False):
    """The network's arguments: three cameras, of which the last is masked, then the tokens, and for pi0 the state."""
    images = []
    for frames in raw["pixels"].values():
        turned = [Image.fromarray(frame[::-1, ::-1].copy()).resize((224, 224), Image.BILINEAR) for frame in frames]
        images.append(torch.tensor(np.array(turned)).permute(0, 3, 1, 2) / 255 * 2 - 1)
    images.append(-torch.ones_like(images[0]))
    image_masks = [torch.full((len(obs.state),), is_real) for is_real in (True, True, False)]

    state = normalize(kind, obs.state, "state")
    encoder = sentencepiece.SentencePieceProcessor(model_file=tokenizer)
    tokens = torch.zeros(len(state), 48 if kind == "pi0" else 200, dtype=torch.long)
    for row, text in enumerate(["open the drawer", TEXTS[1]]):
        encoded = encoder.encode(text, add_bos=True) + encoder.encode("\n")
        if state_in_prompt:
            bins = " ".join(str(int(np.clip(np.floor(128 * (value + 1)), -1, 255))) for value in state[row])
            encoded = encoder.encode(f"Task: {text}, State: {bins};\nAction: ", add_bos=True)
        encoded = encoded[: tokens.shape[1]]
        tokens[row, : len(encoded)] = torch.tensor(encoded)
    arguments = [images, image_masks, tokens, tokens > 0]
    if kind == "pi0":
        arguments.append(padded(state))
    return arguments


def statistics_of(kind, feature):
    return {key: np.array(values) for key, values in norm_stats(kind == "pi0")[feature].items()}


def normalize(kind, values, feature):
    stats = statistics_of(kind, feature)
    if kind == "pi0":
        return (values - stats["mean"]) / (stats["std"] + 1e-6)
    return (values - stats["q01"]) / (stats["q99"] - stats["q01"] + 1e-6) * 2 - 1


def padded(values):
    return torch.nn.functional.pad(torch.tensor(values, dtype=torch.float32), (0, 32 - values.shape[-1]))


def greedy(policy):
    return policy.sample(tiny.scene(PROMPTS, 256)[1], True).actions


@pytest.mark.parametrize(("kind", "state_in_prompt"), [("pi0", False), ("pi05", False), ("pi05", True)])
def test_greedy_actions_follow_openpis_conventions(saved, tokenizer, kind, state_in_prompt):
    folder, network = saved[kind]
    raw, obs = tiny.scene(PROMPTS, 256)
    noise = torch.tensor(np.array([np.random.default_rng(key).normal(size=(CHUNK, 32)) for key in obs.keys.tolist()]))
    inputs = openpi_inputs(kind, raw, obs, tokenizer, state_in_prompt)
    chunk = network.sample_actions(*inputs, noise=noise.float(), num_steps=10).numpy()[:, :5, :7]
    stats = statistics_of(kind, "actions")
    if kind == "pi0":
        wanted = chunk * (stats["std"] + 1e-6) + stats["mean"]
        wanted[:, :, :6] += obs.state[:, None, :6]
    else:
        wanted = (chunk + 1) / 2 * (stats["q99"] - stats["q01"] + 1e-6) + stats["q01"]

    policy = load_policy(folder, tokenizer=tokenizer, dtype="float32", state_in_prompt=state_in_prompt)
    np.testing.assert_allclose(greedy(policy), wanted, atol=2e-5)


@pytest.mark.parametrize("kind", ["pi0", "pi05"])
def test_imitation_is_openpis_loss(saved, tokenizer, kind):
    folder, network = saved[kind]
    raw, obs = tiny.scene(PROMPTS, 256)
    actions = np.random.default_rng(0).uniform(-1, 1, (2, CHUNK, 7)).astype(np.float32)
    relative = actions.copy()
    if kind == "pi0":
        relative[:, :, :6] -= obs.state[:, None, :6]
    target = padded(normalize(kind, relative, "actions"))
    torch.manual_seed(1)
    noise = network.sample_noise(target.shape, "cpu")
    time = network.sample_time(2, "cpu")
    wanted = network(*openpi_inputs(kind, raw, obs, tokenizer), target, noise, time)[:, :, :7]

    policy = load_policy(folder, tokenizer=tokenizer, dtype="float32", horizon=CHUNK)
    torch.manual_seed(1)
    torch.testing.assert_close(policy.imitation_loss(obs, actions), wanted, atol=1e-3, rtol=1e-4)


def test_it_trains_in_bfloat16_reloads_and_exports_in_the_same_layout(saved, tokenizer, tmp_path):
    source = saved["pi05"][0]
    policy = load_policy(source, tokenizer=tokenizer, flow_steps=2)
    assert not policy.scores_exactly and policy.image_size == 256
    before = greedy(policy)
    update(policy, learning_rate=3e-2)
    trained = greedy(policy)
    assert np.abs(trained - before).max() > 0.2

    save_policy(policy, tmp_path / "saved")
    np.testing.assert_array_equal(greedy(load_policy(tmp_path / "saved")), trained)
    export = tmp_path / "export"
    export_policy(policy, export)
    assert set(os.listdir(export)) - {"README.md"} == set(os.listdir(source))
    assert load_file(export / "model.safetensors").keys() == load_file(source / "model.safetensors").keys()
    np.testing.assert_allclose(greedy(load_policy(export, tokenizer=tokenizer, flow_steps=2)), trained, atol=5e-2)


def test_without_a_config_pi0_has_openpis_chunk_unless_told(folder):
    (folder / "config.json").unlink()
    conventions = load_policy(folder, "meta").conventions()
    assert conventions["chunk"] == 50 and conventions["subtracts_pose_from_actions"] and conventions["open"] is None
    assert load_policy(folder, "meta", chunk_size=3).horizon == 3


def test_statistics_may_be_padded_among_others_or_elsewhere(folder, tokenizer, tmp_path):
    def load(source=folder, **settings):
        return load_policy(source, tokenizer=tokenizer, flow_steps=1, **settings)

    wanted = greedy(load())
    wide = {
        name: {key: values + [0] * (32 - len(values)) for key, values in each.items()}
        for name, each in norm_stats(True).items()
    }
    write_statistics(folder / CONVERTED, wide)
    write_statistics(folder / "assets/droid/norm_stats.json", {})
    np.testing.assert_array_equal(greedy(load()), wanted)

    write_statistics(folder / PUBLISHED, norm_stats(False))
    with pytest.raises(UserError, match=r"several statistics.*policy\.norm_stats="):
        load()
    np.testing.assert_array_equal(greedy(load(norm_stats=CONVERTED)), wanted)

    shutil.rmtree(folder / "physical-intelligence")
    shutil.move(folder / "assets", tmp_path)
    with pytest.raises(UserError, match=r"no norm_stats\.json.*policy\.norm_stats="):
        load()
    export_policy(load(norm_stats=str(tmp_path / CONVERTED)), tmp_path / "export")
    np.testing.assert_array_equal(greedy(load(tmp_path / "export")), wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stats: stats.pop("actions"), r"no usable norm_stats\.actions"),
        (lambda stats: stats["state"].update(std=None), "no finite std for state"),
        (lambda stats: stats["state"].update(mean=[1, 2]), r"no usable norm_stats\.state"),
        (lambda stats: stats["state"].update(mean=[0.3] * 8), "shows LIBERO's arm"),
        (lambda stats: stats.update(actions={"mean": [1] * 14, "std": [1] * 14}), "actions have 14 numbers"),
    ],
)
def test_bad_statistics_are_refused_with_their_cause(folder, tokenizer, change, message):
    statistics = norm_stats(True)
    change(statistics)
    write_statistics(folder / CONVERTED, statistics)
    with pytest.raises(UserError, match=message):
        load_policy(folder, tokenizer=tokenizer)


def test_a_wrong_tokenizer_file_or_setting_is_named(folder, tokenizer):
    with pytest.raises(UserError, match=r"not a SentencePiece model.*policy\.tokenizer="):
        load_policy(folder, tokenizer=str(folder / "config.json"))
    with pytest.raises(UserError, match=r"policy\.state_in_prompt"):
        load_policy(folder, tokenizer=tokenizer, state_in_prompt=True)
