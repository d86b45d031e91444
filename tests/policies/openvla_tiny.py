"""Small random OpenVLA checkpoints in the released layout. The same NumPy seed gives the same files anywhere."""

import json
import string
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

VARIANTS = ("openvla", "oft", "simplevla_rl", "rlinf")
WIDTH = 32
STATISTICS = {
    "action": {
        "q01": [-0.7, -0.6, -0.9, -0.1, -0.2, -0.18, 0.0],
        "q99": [0.9, 0.8, 0.93, 0.11, 0.17, 0.14, 1.0],
        "min": [-1.0] * 7,
        "max": [1.0] * 7,
        "mask": [True] * 6 + [False],
    },
    "proprio": {
        "q01": [-0.3, -0.2, 0.9, 2.7, -1.3, -0.4, 0.0, -0.04],
        "q99": [0.1, 0.4, 1.3, 3.3, 0.9, 0.6, 0.04, 0.0],
        "min": [-4.0] * 8,
        "max": [4.0] * 8,
    },
}
CONFIG = {
    "model_type": "openvla",
    "architectures": ["OpenVLAForActionPrediction"],
    "arch_specifier": "no-align+fused-gelu-mlp",
    "vision_backbone_id": "dinosiglip-vit-so-224px",
    "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
    "timm_override_act_layers": [None, None],
    "image_sizes": [224, 224],
    "use_fused_vision_backbone": True,
    "image_resize_strategy": "resize-naive",
    "llm_backbone_id": "llama2-7b-pure",
    "n_action_bins": 256,
    "pad_token_id": 32000,
    "pad_to_multiple_of": 64,
    "text_config": {"model_type": "llama", "vocab_size": 32064, "pad_token_id": 32000},
    "norm_stats": {name: STATISTICS for name in ("bridge_orig", "fractal20220817_data")},
}
_CODE = {  # what tells the variants' modeling files apart
    "openvla": "self.generate(",
    "oft": "NUM_ACTIONS_CHUNK",
    "simplevla_rl": "NUM_ACTIONS_CHUNK generate_action_verl",
    "rlinf": "NUM_ACTIONS_CHUNK",
}


def layers(prefix, sizes):
    """A weight of each shape, with its bias."""
    weights = {f"{prefix}{name}.weight": shape for name, shape in sizes.items()}
    return weights | {f"{prefix}{name}.bias": shape[:1] for name, shape in sizes.items()}


def layout(dino, siglip, llama, patch):
    """Every stored tensor's shape. Each part is (width, the MLP's width, depth)."""
    shapes = {}
    for tower, (d, m, depth) in (("featurizer", dino), ("fused_featurizer", siglip)):
        at = f"vision_backbone.{tower}."
        shapes |= layers(at, {"patch_embed.proj": (d, 3, patch, patch), "norm": (d,)})
        shapes[f"{at}pos_embed"] = (1, (224 // patch) ** 2, d)
        mlp = {"mlp.fc1": (m, d), "mlp.fc2": (d, m)}
        for n in range(depth):
            block = {"norm1": (d,), "norm2": (d,), "attn.qkv": (3 * d, d), "attn.proj": (d, d)}
            shapes |= layers(f"{at}blocks.{n}.", block | mlp)
        if tower == "featurizer":
            shapes |= {f"{at}cls_token": (1, 1, d), f"{at}reg_token": (1, 4, d)}
            shapes |= {f"{at}blocks.{n}.ls{k}.scale_factor": (d,) for n in range(depth) for k in (1, 2)}
        else:
            shapes |= layers(f"{at}attn_pool.", {"q": (d, d), "kv": (2 * d, d), "proj": (d, d), "norm": (d,)} | mlp)
            shapes[f"{at}attn_pool.latent"] = (1, 1, d)
    seen, (d, m, depth) = dino[0] + siglip[0], llama
    shapes |= layers("projector.", {"fc1": (4 * seen, seen), "fc2": (d, 4 * seen), "fc3": (d, d)})
    text = {"model.embed_tokens": (32064, d), "lm_head": (32064, d), "model.norm": (d,)}
    block = {f"self_attn.{name}_proj": (d, d) for name in "qkvo"}
    block |= {"mlp.gate_proj": (m, d), "mlp.up_proj": (m, d), "mlp.down_proj": (d, m)}
    block |= {"input_layernorm": (d,), "post_attention_layernorm": (d,)}
    text |= {f"model.layers.{n}.{name}": shape for n in range(depth) for name, shape in block.items()}
    return shapes | {f"language_model.{name}.weight": shape for name, shape in text.items()}


def uniform(name, shape):
    """In -1..1, from the generator's raw bits, which NumPy keeps the same between releases."""
    bits = np.random.PCG64(zlib.crc32(name.encode())).random_raw(int(np.prod(shape)))
    return ((bits >> 40).astype(np.float32) / 2**23 - 1).reshape(shape)


def random_tensors(shapes):
    """Of a size that keeps every layer's signal near 1, so that a fault anywhere shows in the actions."""
    tensors = {}
    for name, shape in shapes.items():
        values = uniform(name, shape)
        if len(shape) == 1:
            values = 0.2 * values + (not name.endswith("bias"))
        elif name.endswith("weight") and "embed_tokens" not in name:
            values *= np.float32(np.sqrt(3 / np.prod(shape[1:])))
        if name.endswith("q_proj.weight"):  # sharp attention, or OFT's empty slots would all give the same token
            values *= 6
        if name.endswith("lm_head.weight"):  # as after training, other tokens never win
            values[:31744] *= 0.1
            values[32000:] *= 0.1
        tensors[name] = torch.from_numpy(values)
    return tensors


def write(folder, variant, suite="libero_object", adapter=False, depths=(3, 3, 2)):
    """A float32 checkpoint whose files tell its variant. `depths` are the towers' and Llama's. Returns `folder`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)

    def dump(name, value):
        (folder / name).write_text(json.dumps(value))

    shapes = layout((32, 128, depths[0]), (48, 179, depths[1]), (WIDTH, 48, depths[2]), patch=32)
    shards = {name: f"model-0000{1 + name.startswith('language')}-of-00002.safetensors" for name in shapes}
    tensors = random_tensors(shapes)
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in shapes if shards[name] == shard}, folder / shard, {"format": "pt"})
    dump("model.safetensors.index.json", {"metadata": {}, "weight_map": shards})
    text = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": depths[2], "num_attention_heads": 2}
    config = CONFIG | {"text_config": CONFIG["text_config"] | text, "torch_dtype": "float32"}
    dump("config.json", config | ({"num_action_chunks": 8} if variant == "rlinf" else {}))
    dump("dataset_statistics.json", {f"{suite}_no_noops": STATISTICS})
    (folder / "modeling_prismatic.py").write_text(f"raise SystemExit('never to be run')  # {_CODE[variant]}\n")
    half = [0.5] * 3
    saved = [([0.484375, 0.455078125, 0.40625], [0.228515625, 0.2236328125, 0.224609375]), (half, half)]
    dump(
        "preprocessor_config.json",
        {
            "use_fused_vision_backbone": True,
            "image_resize_strategy": "resize-naive",
            "input_sizes": [[3, 224, 224]] * 2,
            "interpolations": ["bicubic"] * 2,
            "means": [[0.485, 0.456, 0.406], half],
            "stds": [[0.229, 0.224, 0.225], half],
            "tvf_normalize_params": [{"mean": mean, "std": std, "inplace": False} for mean, std in saved],
        },
    )
    _write_tokenizer(folder)
    if variant == "oft":
        d = WIDTH
        head = {"layer_norm1": (7 * d,), "fc1": (d, 7 * d), "layer_norm2": (d,), "fc2": (7, d)}
        head |= {f"mlp_resnet_blocks.{n}.ffn.{k}": (d,) * (k + 1) for n in (0, 1) for k in (0, 1)}
        weights = random_tensors(layers("module.model.", head))
        weights["module.model.fc2.weight"] *= 0.1  # or one step of 1e-5 would move an action past its noise
        weights["module.model.fc2.bias"][-1] = 0.5  # the gripper both opens and closes
        torch.save(weights, folder / "action_head--100_checkpoint.pt")
        proprio = layers("module.", {"fc1": (d, 8), "fc2": (d, d)})
        torch.save(random_tensors(proprio), folder / "proprio_projector--100_checkpoint.pt")
    if adapter:
        _write_adapter(folder / "lora_adapter", tensors)
    return folder


def _write_tokenizer(folder):
    """A token for each letter, with Llama's special ids."""
    from tokenizers import Tokenizer, models, normalizers, processors

    letters = ["<unk>", "<s>", "</s>", *string.ascii_letters, *":?\n"]
    vocabulary = {letter: index for index, letter in enumerate(letters)} | {"▁": 29871, "<PAD>": 32000}
    tokenizer = Tokenizer(models.BPE({}, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    stored = json.loads(tokenizer.to_str())
    stored["model"]["vocab"] = vocabulary
    (folder / "tokenizer.json").write_text(json.dumps(stored))


def _write_adapter(folder, tensors):
    """On RLinf's targets, which include the patches' convolution."""
    targets = ["proj", "qkv", "fc1", "fc2", "q", "kv", "fc3", "q_proj", "v_proj", "down_proj", "lm_head"]
    shapes = {}
    for name, tensor in tensors.items():
        if name.endswith("weight") and name.split(".")[-2] in targets:
            layer, (rows, *rest) = f"base_model.model.{name.removesuffix('.weight')}", tensor.shape
            shapes |= {f"{layer}.lora_A.weight": (2, *rest), f"{layer}.lora_B.weight": (rows, 2, *[1] * len(rest[1:]))}
    whole = {"base_model.model.language_model.lm_head.base_layer.weight": tensors["language_model.lm_head.weight"]}
    folder.mkdir()
    save_file(random_tensors(shapes) | whole, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 1, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def scenes():
    """Two rows of upright 256 px frames, states and instructions. Frames have flat areas, edges and fine texture."""
    images = {}
    for camera in ("agentview", "wrist"):
        tiles = uniform(camera, (2, 12, 12, 3)).repeat(23, 1).repeat(23, 2)[:, :256, :256]
        texture = uniform(f"{camera} texture", (2, 256, 256, 3)) * (np.arange(256) > 128)[:, None]
        images[camera] = (128 + 140 * tiles + 30 * texture).clip(0, 255).astype(np.uint8)
    state = np.array([[-0.2, 0.1, 1.1, 3.1, 0.2, -0.1, 0.03, -0.03], [0.3, -0.1, 0.8, 2.9, -1, 0.5, 0.01, -0.02]])
    return images, state.astype(np.float32), ["Open the TOP drawer", "put the bowl on the stove and turn it on"]
