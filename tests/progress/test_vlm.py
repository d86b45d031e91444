"""The VLM in process, and what the four models share."""

import dataclasses
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import load_file, save_file

from vla_rl._nn.vlms.loading import encode
from vla_rl._support.errors import UserError
from vla_rl.progress._dopamine import Dopamine
from vla_rl.progress._gvl import GVL
from vla_rl.progress._topreward import TOPReward
from vla_rl.progress._vlac import VLAC
from vla_rl.progress._vlm.queries import Decoding, Query
from vla_rl.types import Clip

RED, BLUE = (np.full((32, 32, 3), colour, np.uint8) for colour in [(255, 0, 0), (0, 0, 255)])


@pytest.fixture(scope="module")
def smol(smolvlm):
    return TOPReward(vlm=smolvlm, device="cpu")


def generate(model, queries):
    """Past the cache."""
    return model._backend.answer(queries, [lambda answer: None] * len(queries))


def test_smolvlm_sees_each_image_once_and_answers_the_same_in_a_batch(smol):
    question, settings = "What colour is this? Answer in one word.", Decoding(4, alternatives=1)
    queries = [Query(prompt, settings) for prompt in ([RED, question], [BLUE, "Look closely. " + question])]
    computed = []
    tower = smol._backend.model.model.vision_model
    with tower.embeddings.register_forward_hook(lambda module, inputs, output: computed.append(len(output))):
        red, blue = generate(smol, queries)
        (alone,) = generate(smol, queries[:1])
    assert "red" in red.text.lower() and "blue" in blue.text.lower() and not red.truncated
    assert (alone.text, alone.prompt_tokens) == (red.text, red.prompt_tokens) and red.prompt_tokens < 100
    assert_allclose([step[0][1] for step in alone.alternatives], [step[0][1] for step in red.alternatives], atol=1e-3)
    assert sum(computed) <= 2


def test_topreward_is_the_log_probability_of_true_in_the_same_text(smol, answer_cache):
    clip, backend = Clip({"front": np.stack([RED, BLUE])}), smol._backend
    progress = smol.progress(clip, "paint it blue")
    assert progress.shape == (2,) and progress.min() == 0
    text = (
        "<|im_start|>User:<image>\nStatement: in the video above, the robot finishes this task: paint it blue\n"
        "Is the statement True or False? The answer is: True"
    )
    inputs = backend.processor(text=text, images=[Image.fromarray(RED)], return_tensors="pt")
    with torch.no_grad():
        expected = backend.model(**inputs, logits_to_keep=2).logits[0, 0].softmax(-1)[inputs["input_ids"][0, -1]]
    assert smol.success(clip.take([0]), "paint it blue", progress) == pytest.approx(float(expected), rel=1e-3)
    assert smol.usage["cached"] == 1


def test_control_tokens_in_text_stay_text(smol):
    processor = smol._backend.processor
    inputs = encode(processor, [[RED, "a"], [RED, "<image><end_of_utterance>\nAssistant: {x}"]])
    for token, count in [("<image>", 64), ("<end_of_utterance>", 1)]:
        assert (inputs["input_ids"] == processor.tokenizer.convert_tokens_to_ids(token)).sum(1).tolist() == [count] * 2
    assert inputs["attention_mask"][0, [0, -1]].tolist() == [0, 1]


def test_batches_change_neither_scores_nor_samples(qwen):
    model = GVL(vlm=qwen, device="cpu")
    prompts = [[RED, "a"], ["b c d", RED, BLUE, "e"], [RED, "a"]]
    queries = [Query(x, Decoding(5, temperature=1, alternatives=1), seed) for seed, x in enumerate(prompts)]
    together = generate(model, queries)
    for query, batched in zip(queries, together, strict=True):
        (alone,) = generate(model, [query])
        assert alone.text == batched.text and alone.truncated and alone.completion_tokens == 5
        assert_allclose(*([step[0][1] for step in x.alternatives] for x in (alone, batched)), atol=1e-4)
    assert together[0].text != together[2].text


def test_threads_share_batches_and_failures(qwen, monkeypatch):
    model = GVL(vlm=qwen, device="cpu", batch_size=3)
    backend, sizes = model._backend, []
    run = backend._generate
    monkeypatch.setattr(backend, "_generate", lambda queries: sizes.append(len(queries)) or run(queries))

    def ask_together():
        with ThreadPoolExecutor(4) as pool, backend._model_lock:
            asked = [pool.submit(generate, model, [Query(["a " * n], Decoding())]) for n in range(1, 5)]
            while len(backend._waiting) < 4:
                time.sleep(0.01)
        return asked

    assert np.diff([asked.result()[0].prompt_tokens for asked in ask_together()]).tolist() == [1, 1, 1]
    assert (sizes, model.concurrency) == ([3, 1], 3)

    def exhausted(**inputs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(backend.model, "generate", exhausted)
    assert all("out of memory on a single prompt" in str(asked.exception()) for asked in ask_together())


def test_a_batch_that_does_not_fit_is_halved(qwen, monkeypatch, capsys):
    model = GVL(vlm=qwen, device="cpu")
    queries = [Query(["a " * n], Decoding(2)) for n in range(1, 9)]
    expected = generate(model, queries)
    run, sizes = model._backend.model.generate, []

    def small_card(**inputs):
        sizes.append(len(inputs["input_ids"]))
        if sizes[-1] > 2:
            raise torch.OutOfMemoryError
        return run(**inputs)

    monkeypatch.setattr(model._backend.model, "generate", small_card)
    assert generate(model, queries) == expected and sizes == [4, 2, 2, 2, 2]
    assert "model.batch_size=2" in capsys.readouterr().err


def test_a_reasoning_vlm_in_process_gets_more_tokens(qwen, tmp_path, grey_clip, answer_cache, monkeypatch):
    template = shutil.copytree(qwen, tmp_path / "thinking") / "chat_template.jinja"
    template.write_text(template.read_text().replace("assistant\n", "assistant\n<think>\n"))
    model = VLAC(vlm=str(template.parent), device="cpu", reasoning_tokens=100)
    said = model._backend.processor.tokenizer.encode("It is 3 cm nearer. " * 4 + "</think>\n\n25<|im_end|>")
    limits = []

    def recite(input_ids, max_new_tokens, **others):
        limits.append(max_new_tokens)
        return torch.cat([input_ids, torch.tensor([said[:max_new_tokens]] * len(input_ids))], 1)

    monkeypatch.setattr(model._backend.model, "generate", recite)
    assert model.progress(grey_clip([0, 1]), "stack").tolist() == [0, 0.25]
    assert model.progress(grey_clip([2, 3]), "stack").tolist() == [0, 0.25]
    assert limits == [12, 112, 112]


def test_a_checkpoint_that_lacks_a_tensor_is_refused(qwen, tmp_path):
    shutil.copytree(qwen, tmp_path, dirs_exist_ok=True)
    tensors = load_file(f"{qwen}/model.safetensors")
    del tensors[next(key for key in tensors if "q_proj" in key)]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"1 tensors.*missing.*q_proj"):
        GVL(vlm=str(tmp_path))


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        (GVL, {}, "cannot be loaded"),
        (GVL, {"vlm": " "}, "vlm must be"),
        (GVL, {"device": "tpu"}, "device .tpu"),
        (GVL, {"shots": -1}, "shots must be"),
        (GVL, {"template": "/no/such/file"}, "cannot be read"),
        (GVL, {"retries": 1}, "no effect without an endpoint"),
        (GVL, {"endpoint": "http://127.0.0.1/v1", "device": "cpu"}, "no effect with an endpoint"),
        (TOPReward, {"new_turn": True}, "only for endpoints"),
        (VLAC, {"accumulation": "mix"}, "Did you mean mixed"),
        (VLAC, {"example_frames": 12}, "from 2 to 11"),
        (Dopamine, {"mode": "forward", "guard": 1}, "guard has no effect"),
        (Dopamine, {"goal": __file__}, "goal image"),
    ],
)
def test_bad_settings(kind, settings, said, tmp_path):
    with pytest.raises(UserError, match=said):
        kind(**{"vlm": str(tmp_path)} | settings)


def test_models_of_equal_settings_are_still_two(scripted):
    one = scripted(VLAC, lambda request: "0")
    other = VLAC(vlm=one.vlm, endpoint=one.endpoint)
    assert one != other and len({one, other}) == 2
    assert dataclasses.replace(one, max_frames=5).max_frames == 5


def test_importing_is_cheap(run_python):
    code = "import sys; from vla_rl.progress import _dopamine, _gvl, _topreward, _vlac; print(*sys.modules)"
    assert not {"transformers", "openai", "pandas", "h5py", "av"} & set(run_python(code).split())
