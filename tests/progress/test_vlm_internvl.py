"""Small random checkpoints in InternVL2's released layout."""

import json
import zlib

import numpy as np
import pytest
import sentencepiece
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from vla_rl._nn.vlms.loading import encode, load_vlm
from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._vlac import VLAC
from vla_rl.progress._vlm.queries import Decoding, Query

ADDED = {"<|im_end|>": 300, "<|im_start|>": 301, "<img>": 302, "</img>": 303, "<IMG_CONTEXT>": 304}
IDS = [1, 301, 40, 302, *[304] * 4, 303, 41, 302, *[304] * 4, 303, 42, 43, 300]
PIXELS = np.sin(np.arange(2 * 3 * 56 * 56, dtype=np.float32) * 0.37).reshape(2, 3, 56, 56)
# The first logits after IDS and PIXELS, from OpenGVLab/InternVL's own InternVLChatModel on these checkpoints.
AUTHORS = {
    "InternLM2": [-5.09661, -1.52694, -0.2639, 0.95423, -3.99156, -3.79548],
    "Qwen2": [1.375, 0.7763, 1.16079, -5.62586, -0.01952, -2.07964],
}


def shapes(language):
    def affine(name, *shape):
        return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}

    found = {
        "vision_model.embeddings.class_embedding": (1, 1, 16),
        "vision_model.embeddings.position_embedding": (1, 17, 16),
    }
    found |= affine("vision_model.embeddings.patch_embedding", 16, 3, 14, 14)
    found |= affine("mlp1.0", 64) | affine("mlp1.1", 32, 64) | affine("mlp1.3", 32, 32)
    for layer in range(2):
        vit, llm = f"vision_model.encoder.layers.{layer}", f"language_model.model.layers.{layer}"
        found |= {f"{vit}.ls1": (16,), f"{vit}.ls2": (16,)} | affine(f"{vit}.norm1", 16) | affine(f"{vit}.norm2", 16)
        found |= affine(f"{vit}.attn.qkv", 48, 16) | affine(f"{vit}.attn.proj", 16, 16)
        found |= affine(f"{vit}.mlp.fc1", 24, 16) | affine(f"{vit}.mlp.fc2", 16, 24)
        if language == "InternLM2":
            plain = {"attention.wqkv": (64, 32), "attention.wo": (32, 32), "attention_norm": (32,), "ffn_norm": (32,)}
            plain |= {"feed_forward.w1": (40, 32), "feed_forward.w2": (32, 40), "feed_forward.w3": (40, 32)}
        else:
            plain = {"self_attn.o_proj": (32, 32), "input_layernorm": (32,), "post_attention_layernorm": (32,)}
            plain |= {"mlp.gate_proj": (40, 32), "mlp.down_proj": (32, 40), "mlp.up_proj": (40, 32)}
            for part, rows in {"q": 32, "k": 16, "v": 16}.items():
                found |= affine(f"{llm}.self_attn.{part}_proj", rows, 32)
        found |= {f"{llm}.{name}.weight": shape for name, shape in plain.items()}
    ends = ["model.tok_embeddings", "output"] if language == "InternLM2" else ["model.embed_tokens", "lm_head"]
    return (
        found
        | {f"language_model.{end}.weight": (305, 32) for end in ends}
        | {"language_model.model.norm.weight": (32,)}
    )


def checkpoint(folder, language):
    tensors = {}
    for name, shape in shapes(language).items():
        noise = 0.3 * np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)  # a stream that never changes
        tensors[name] = torch.tensor(noise + (len(shape) == 1 and name.endswith("weight"))).bfloat16()
    for shard in range(2):
        save_file(dict(list(tensors.items())[shard::2]), folder / f"model-0000{shard + 1}-of-00002.safetensors")
    vit = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vit |= {"image_size": 56, "patch_size": 14, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    vit |= {"qkv_bias": True, "qk_normalization": False, "norm_type": "layer_norm"}
    llm = {"architectures": [f"{language}ForCausalLM"], "hidden_size": 32, "intermediate_size": 40, "vocab_size": 305}
    llm |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_act": "silu"}
    llm |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 1024, "rope_theta": 1000000, "tie_word_embeddings": False}
    if language == "InternLM2":
        llm |= {"bias": False, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the user and the assistant of the system compare two images of a task"] * 9),
            model_prefix=folder / "tokenizer",
            vocab_size=300,
            model_type="bpe",
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    else:
        letters = [chr(code) for code in range(33, 33 + 299)]  # they include byte-level BPE's alphabet
        (folder / "vocab.json").write_text(json.dumps({x: id_ for id_, x in enumerate([*letters, "<|endoftext|>"])}))
        (folder / "merges.txt").write_text("#version: 0.2\n")
    added = {id_: {"content": token, "special": True, "normalized": False} for token, id_ in ADDED.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    config = {"model_type": "internvl_chat", "vision_config": vit, "llm_config": llm, "template": "internlm2-chat"}
    config |= {"downsample_ratio": 0.5, "force_image_size": 56, "ps_version": "v2", "select_layer": -1}
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    return str(folder)


@pytest.mark.parametrize("language", ["InternLM2", "Qwen2"])
def test_logits_and_input_are_the_authors(tmp_path, language):
    model, processor = load_vlm(checkpoint(tmp_path, language), "cpu")
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([IDS]), pixel_values=torch.from_numpy(PIXELS)).logits
    assert_allclose(logits[0, -1, :6], AUTHORS[language], atol=1e-4)

    white = np.full((9, 7, 3), 255, np.uint8)
    inputs = encode(processor, [["two ", white, "\n<img> <task>"], [white]], system="the task")
    spelling = {id_: token for token, id_ in ADDED.items()}
    ids = inputs["input_ids"][0].tolist()
    assert (ids[0] == 1) == (language == "InternLM2")
    assert "".join(spelling.get(x) or processor.tokenizer.decode([x], True) or " " for x in ids).lstrip() == (
        "<|im_start|>system\nthe task<|im_end|>\n<|im_start|>user\ntwo <img>" + "<IMG_CONTEXT>" * 4 + "</img>\n"
        "\n< img> <task><|im_end|>\n<|im_start|>assistant\n"
    )
    assert inputs["attention_mask"][1, [0, -1]].tolist() == [0, 1]
    assert_allclose(inputs["pixel_values"][:, :, 0, 0], [[2.2489, 2.4286, 2.64]] * 2, atol=1e-4)


def test_faulty_tensors_are_named(tmp_path):
    name = checkpoint(tmp_path, "InternLM2")
    one, other = sorted(tmp_path.glob("*.safetensors"))
    tensors = load_file(one) | load_file(other) | {"value_head.weight": torch.zeros(1)}
    tensors["language_model.model.layers.1.attention.wqkv.weight"] = torch.zeros(96, 32)
    del tensors["mlp1.3.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    one.unlink(), other.unlink()
    with pytest.raises(UserError, match=r"missing \(mlp1.3.bias.*value_head.*wqkv.weight is \[96, 32\], not \[64, 32"):
        load_vlm(name, "cpu")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights are not read"):
        load_vlm(name, "cpu")


def test_vlac_runs_on_it_and_new_weights_are_asked_anew(tmp_path, grey_clip, answer_cache):
    (folder := tmp_path / "vlac").mkdir()
    for cached in (0, 1, 0):
        if not cached:
            checkpoint(folder, "InternLM2")
        model = VLAC(vlm=str(folder), soft=True)
        with pytest.raises(Unusable, match="it answered"):
            model.progress(grey_clip([0, 1, 2]), "stack")
        assert (model.usage["cached"], model.usage["unparsed"]) == (0, 2)  # random weights say nothing worth keeping
        model._ask([Query(["y"], Decoding(1))], lambda answer: True)
        assert model.usage["cached"] == cached
    long, short = model._ask([Query([text], Decoding(2)) for text in ("x" * 2000, "x")], lambda answer: True)
    assert "the VLM takes 1024" in long.rejected and not short.rejected
