import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from vla_rl._support.errors import Unusable, UserError
from vla_rl.progress._gvl import GVL
from vla_rl.progress._topreward import TOPReward
from vla_rl.progress._vlac import VLAC
from vla_rl.progress._vlm.queries import Decoding, Query

KEY = "sk-test-0123456789"


def stop(model, clip):
    """The whole report of an error that must end the run, rather than one episode."""
    with pytest.raises(UserError) as caught:
        model.progress(clip, "stack")
    assert caught.type is UserError
    return "".join(traceback.format_exception(caught.value))


def any_answer(answer):
    return True


def test_a_real_server(smolvlm, grey_clip, answer_cache, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(unsplit(smolvlm, tmp_path))]
    name, log = command[-1], tmp_path / "server.log"
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    url = f"http://127.0.0.1:{port}/v1"
    red = np.full((32, 32, 3), (255, 0, 0), np.uint8)
    query = Query([red, "What colour is this? Answer in one word."], Decoding(4))
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            model, deadline = GVL(vlm=name, endpoint=url), time.monotonic() + 300
            while not listening(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            (answer,) = model._ask([query], any_answer)
            assert "red" in answer.text.lower() and model.usage["prompt_tokens"] > 64
            clip = grey_clip([0])
            assert "no log-probabilities" in stop(TOPReward(vlm=name, endpoint=url, new_turn=True), clip)
            assert "new_turn=true" in stop(TOPReward(vlm=name, endpoint=url), clip)
            assert "model.vlm" in stop(VLAC(vlm="another", endpoint=url), grey_clip([0, 1]))
        finally:
            server.kill()
    resumed = GVL(vlm=name, endpoint=url, retries=0)
    assert resumed._ask([query], any_answer) == [answer] and resumed.usage == {"queries": 1, "cached": 1}
    assert "cannot be reached" in stop(resumed, grey_clip([0, 1]))


def unsplit(name, tmp_path):
    """The checkpoint with one tile for an image. The server would compute 17."""
    from huggingface_hub import snapshot_download

    source = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="onnx/*")
    (folder := tmp_path / "served").mkdir()
    for entry in os.scandir(source):
        if entry.name != "preprocessor_config.json":
            (folder / entry.name).symlink_to(entry.path)
        else:
            with open(entry.path) as file:
                text = file.read().replace('"do_image_splitting": true', '"do_image_splitting": false')
            (folder / entry.name).write_text(text)
    return folder


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_retries_wait_as_long_as_the_server_says(scripted, grey_clip):
    replies, times = [(500, "{}", {}), (429, "{}", {"Retry-After": "1.5"}), "50"], []
    model = scripted(VLAC, lambda r: times.append(time.monotonic()) or replies.pop(0))
    assert model.progress(grey_clip([0, 1]), "stack").tolist() == [0, 0.5]
    assert times[2] - times[1] >= 1.5
    assert model.usage == {"queries": 1, "cached": 0, "unparsed": 0, "prompt_tokens": 7, "completion_tokens": 2}


@pytest.mark.parametrize(
    ("reply", "said", "tries"),
    [
        ((401, f"Wrong key {KEY[:12]}***", {}), "refused the key", 1),
        ((400, f"API key not valid: {KEY}", {}), "API key not valid: [key]", 1),
        ((404, "no such route", {}), "ends in /v1", 1),
        ((307, "", {"Location": "/elsewhere"}), "status 307", 1),
        ((429, "slow down", {"Retry-After": "0.01"}), "Lower model.concurrency", 2),
        ((500, f"crashed on {KEY}", {"Retry-After": "0.01"}), "crashed on [key]", 2),
        ((200, f"<html>{KEY}", {}), "did not answer as a chat endpoint", 1),
        ((200, '{"choices": [3]}', {}), "did not answer as a chat endpoint", 1),
        ((200, '{"status": "ok"}', {}), "did not answer as a chat endpoint", 1),
        ((403, "this key may not use the model", {}), "refused the key", 1),
        ((402, '{"error": {"code": 402, "message": "Insufficient credits"}}', {}), "out of credit", 1),
        ((429, '{"error": {"code": "insufficient_quota"}}', {}), "out of credit", 1),
        ((429, "come back tomorrow", {"Retry-After": "86400"}), "come back tomorrow", 1),
        ((400, "At most 1 image(s) may be provided in one prompt.", {}), "what the server supports", 1),
        ((200, '{"error": {"code": 401, "message": "No auth"}}', {}), "refused the key", 1),
    ],
)
def test_faults_stop_the_run_at_once_and_keep_the_key(
    scripted, grey_clip, monkeypatch, answer_cache, reply, said, tries
):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    model = scripted(VLAC, lambda r: reply, api_key_env="MY_KEY", retries=1, concurrency=1)
    report = stop(model, grey_clip(range(6)))
    assert said in report and KEY[:12] not in report + repr(model)
    assert [r.headers["Authorization"] for r in model.requests] == [f"Bearer {KEY}"] * tries
    assert not answer_cache.exists()


def test_a_silent_server_times_out(scripted, grey_clip):
    model = scripted(VLAC, lambda r: time.sleep(2) or "50", timeout=0.2, retries=0)
    assert "model.timeout" in stop(model, grey_clip([0, 1]))


@pytest.mark.parametrize("refusal", [(400, "context too long", {}), {"finish_reason": "content_filter"}, ""])
def test_gvl_asks_twice_before_it_loses_an_episode_and_caches_no_refusal(scripted, grey_clip, refusal):
    replies = [refusal, refusal, refusal, "Frame 1: 50%"]
    model = scripted(GVL, lambda r: replies.pop(0))
    with pytest.raises(Unusable, match=r"context too long|withheld|answered ''"):
        model.progress(grey_clip([0, 1]), "stack")
    assert model.progress(grey_clip([0, 1]), "stack")[1] == 0.5 and not replies


def test_a_vllm_that_moves_images_to_the_front_is_refused(scripted, grey_clip, answer_cache):
    assert "--interleave-mm-strings" in stop(scripted(VLAC, lambda r: "50", vllm="as it comes"), grey_clip(range(4)))
    assert not answer_cache.exists()
    images_first = scripted(TOPReward, lambda r: [{"True": len(r.levels) - 3}], vllm="as it comes")
    assert images_first.progress(grey_clip([0, 1]), "stack").tolist() == [0, 1] and not images_first.inquiries


@pytest.mark.parametrize(
    ("vllm", "tokenized", "warnings"), [("--interleave-mm-strings", 2, 0), ("behind a proxy", 2, 1), (None, 0, 0)]
)
def test_the_order_of_images_is_checked_once_and_only_on_vllm(scripted, grey_clip, capsys, vllm, tokenized, warnings):
    model = scripted(VLAC, lambda r: "50", vllm=vllm)
    assert model.progress(grey_clip(range(4)), "stack")[-1] == 0.875
    assert [path for path, _ in model.inquiries] == ["/v1/models"] + ["/tokenize"] * tokenized
    assert capsys.readouterr().err.count("--interleave-mm-strings") == warnings


def test_the_other_name_for_the_token_limit(scripted, grey_clip):
    refusal = 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", {}
    model = scripted(VLAC, lambda r: refusal if "max_tokens" in r.body else "50", concurrency=1)
    assert model.progress(grey_clip([0, 1, 2]), "stack")[2] == 0.75
    assert [r.body.get("max_completion_tokens") for r in model.requests] == [None, 12, 12]


@pytest.mark.parametrize("variable", [None, "MY_KEY"])
def test_only_the_named_key_is_sent_and_none_is_stored(scripted, grey_clip, monkeypatch, answer_cache, variable):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: ambient\nauthorization: Bearer ambient")
    monkeypatch.setenv("MY_KEY", KEY)
    model = scripted(GVL, lambda r: f"Frame 1: 5%\n{r.headers['Authorization']}", api_key_env=variable)
    model.progress(grey_clip([0, 1]), "stack")
    for headers in (model.requests[0].headers, model.inquiries[0][1]):
        assert "ambient" not in str(headers) and headers["Authorization"] == (variable and f"Bearer {KEY}")
    (entry,) = answer_cache.glob("*/*")
    assert KEY not in entry.read_text()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"endpoint": f"http://me:{KEY}@127.0.0.1/v1"}, "no credentials"),
        ({"endpoint": f"http://127.0.0.1/v1?key={KEY}"}, "no credentials"),
        ({"endpoint": f"127.0.0.1:{KEY}"}, "base URL"),
        ({"api_key_env": KEY}, "not the key"),
        ({"api_key_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
        ({"api_key_env": "BROKEN_KEY"}, "BROKEN_KEY holds"),
    ],
)
def test_bad_access_is_refused_before_any_request(monkeypatch, settings, said):
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\nmore")
    with pytest.raises(UserError, match=said) as caught:
        GVL(**{"endpoint": "http://127.0.0.1/v1"} | settings)
    assert KEY not in str(caught.value)


def test_concurrency_is_bounded_across_threads(scripted, grey_clip):
    together, inside, seen = threading.Barrier(3, timeout=20), [], []

    def script(request):
        inside.append(request)
        together.wait()
        time.sleep(0.05)
        seen.append(len(inside))
        inside.remove(request)
        return "10"

    model = scripted(VLAC, script, concurrency=3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: model.progress(grey_clip(range(k, k + 4)), "stack"), [0, 10, 20, 30]))
    assert max(seen) == 3 and (model.usage["queries"], model.usage["prompt_tokens"]) == (12, 84)


def test_a_stopped_run_pays_only_for_what_is_left_or_damaged(scripted, grey_clip, answer_cache):
    down = {3}
    model = scripted(VLAC, lambda r: (500, "", {}) if r.levels[1] in down else "50", retries=0, concurrency=1)
    clip = grey_clip(range(5))
    stop(model, clip)
    down.clear()
    progress = model.progress(clip, "stack")
    assert [r.levels[1] for r in model.requests] == [1, 2, 3, 3, 4]
    cut, altered, emptied, _ = answer_cache.glob("*/*")
    cut.write_text(cut.read_text()[:30])
    altered.write_text(altered.read_text().replace('"50"', '"90"'))
    emptied.write_text("[]")
    assert model.progress(clip, "stack").tolist() == progress.tolist() and len(model.requests) == 8


def test_the_cache_tells_queries_apart(scripted, grey_clip):
    greedy = scripted(GVL, lambda r: "Frame 1: 5%")
    sampling, other = (
        GVL(vlm=greedy.vlm, endpoint=greedy.endpoint, temperature=1),
        GVL(vlm="b", endpoint=greedy.endpoint),
    )
    for _ in range(2):
        for model in (greedy, sampling, other):
            for clip in (grey_clip([0, 1]), grey_clip([0, 1], seed=1), grey_clip([0, 1], size=(32, 24))):
                model.progress(clip, "stack")
        greedy.progress(clip, "unstack")
    assert len(greedy.requests) == 2 + 3 + 2 + 1  # the seed matters only when sampling
