"""Each kind of reply that OpenAI, Azure, Gemini, OpenRouter and vLLM give, from a server on this machine."""

import json
import math
import os
import signal
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from email.utils import formatdate

import numpy as np
import pytest
from numpy.testing import assert_allclose

from vla_rl._support.cancellation import cancel_on
from vla_rl.progress import GVL, VLAC, Dopamine, Judge, TOPReward
from vla_rl.progress._vlm import cache
from vla_rl.progress._vlm.queries import Answer

SOON = {"Retry-After": "0.01"}


def reply(body, status=200, headers=None):
    return status, json.dumps(body), headers or {}


def cut_off(**message):
    return {"finish_reason": "length", "message": message}


BAD_ANSWERS = {
    "OpenAI's filter": {"finish_reason": "content_filter", "message": {"content": "5"}},
    "Gemini's filter": {"finish_reason": "content_filter: PROHIBITED_CONTENT", "index": 0},
    "Gemini's filter, in mid-answer": {"finish_reason": "content_filter: OTHER", "message": {"content": "5"}},
    "a length stop without a message": {"finish_reason": "length", "index": 0},
    "a null message": {"finish_reason": "stop", "message": None},
    "null content": {"finish_reason": "stop", "message": {"content": None, "reasoning": "50"}},
    "empty content": "",
    "prose": "I cannot tell.",
    "a refusal": {"finish_reason": "stop", "message": {"content": None, "refusal": "I can't help with that."}},
    "empty choices": reply({"choices": []}),
    "null choices": reply({"choices": None}),
    "no choices": reply({"object": "chat.completion"}),
    "an error with status 200": reply({"error": {"code": 502, "message": "Provider returned error"}}),
    "an error without a code": reply({"error": "Internal error"}),
    "a bad request with status 200": reply({"error": {"code": 400, "message": "Invalid image"}}),
    "an error in the choice": {"finish_reason": "error", "message": {"content": "5"}, "error": {"code": 503}},
    "only keep-alive spaces": (200, "\n   \n", {}),
    "a reply that is cut": (200, '{"choices": [{"mess', {}),
    "Azure's prompt filter": reply({"error": {"code": "content_filter", "param": "prompt"}}, 400),
    "OpenRouter's moderation": reply({"error": {"code": 403, "message": "Your input was flagged"}}, 403),
    "a request that is too large": (413, "", {}),
}


@pytest.mark.parametrize("bad", BAD_ANSWERS.values(), ids=BAD_ANSWERS)
def test_a_bad_answer_costs_one_frame_and_is_not_cached(scripted, grey_clip, bad):
    spoiled = {(1, 2)}
    model = scripted(VLAC, lambda r: bad if tuple(r.levels) in spoiled else "50", retries=0, concurrency=1)
    clip = grey_clip(range(4))
    assert_allclose(model.progress(clip, "stack"), [0, 0.5, np.nan, 0.75])
    spoiled.clear()
    model.requests.clear()
    assert_allclose(model.progress(clip, "stack"), [0, 0.5, 0.75, 0.875])
    assert [request.levels for request in model.requests] == [[1, 2]]


def test_an_error_in_a_reply_is_tried_again(scripted, grey_clip):
    replies = [reply({"error": {"code": 429, "message": "Rate limited upstream"}}), "50"]
    model = scripted(VLAC, lambda r: replies.pop(0))
    assert model.progress(grey_clip([0, 1]), "stack").tolist() == [0, 0.5]


def test_retry_after_may_be_a_date(scripted, grey_clip):
    ready = math.ceil(time.time()) + 1
    model = scripted(
        VLAC,
        lambda r: "50" if time.time() > ready - 0.05 else (503, "", {"Retry-After": formatdate(ready, usegmt=True)}),
        retries=1,
    )
    assert model.progress(grey_clip([0, 1]), "stack").tolist() == [0, 0.5]


def test_a_server_that_fails_on_one_request_while_it_answers_others_costs_one_frame(scripted, grey_clip):
    def script(request):
        if request.levels != [1, 2]:
            failed.wait(20)
            return "50"
        failed.set()
        while model.usage["prompt_tokens"] == 0:
            time.sleep(0.01)
        return 500, "cannot decode the image", SOON

    failed = threading.Event()
    model = scripted(VLAC, script, retries=1)
    assert_allclose(model.progress(grey_clip(range(4)), "stack"), [0, 0.5, np.nan, 0.75])


def test_one_answer_without_log_probabilities_costs_one_frame(scripted, grey_clip):
    model = scripted(
        TOPReward, lambda r: "True" if len(r.levels) == 2 else [{"True": len(r.levels) - 4}], concurrency=1
    )
    assert_allclose(model.progress(grey_clip(range(3)), "stack"), [0, np.nan, 1])


@pytest.mark.parametrize(("kind", "good"), [(VLAC, "50"), (GVL, "Frame 1: 50%")])
def test_an_empty_answer_that_is_already_in_the_cache_is_asked_again(scripted, grey_clip, answer_cache, kind, good):
    model = scripted(kind, lambda r: good)
    model.progress(grey_clip([0, 1]), "stack")
    (entry,) = answer_cache.glob("*/*")
    cache.store(entry, Answer(""))
    for _ in range(2):
        assert model.progress(grey_clip([0, 1]), "stack").tolist() == [0, 0.5]
    assert len(model.requests) == 2


def test_an_answer_that_skips_a_frame_is_used_and_not_cached(scripted, grey_clip, answer_cache):
    progress = scripted(GVL, lambda r: "Frame 1: 50%").progress(grey_clip([0, 1, 2]), "stack")
    assert np.isnan(progress).sum() == 1 and np.nanmax(progress) == 0.5
    assert not answer_cache.exists()


REASONING = {  # what a server says when the limit is too low, and what it puts before the answer otherwise
    "hidden": (cut_off(content=""), ""),
    "without a message": ({"finish_reason": "length"}, ""),
    "in a field": (cut_off(content=None, reasoning_content="Hm"), ""),
    "in tags": (cut_off(content="<think>Hm"), "<think><score>9%</score>?</think>\n\n"),
    "opened by the template": (cut_off(content="Hm"), "<score>9%</score>?\n</think>\n\n"),
}


@pytest.mark.parametrize(("too_short", "prefix"), REASONING.values(), ids=REASONING)
@pytest.mark.parametrize(("kind", "text", "limit"), [(VLAC, "50", 12), (Dopamine, "<score>50%</score>", 32)])
def test_a_reasoning_model_gets_more_tokens(scripted, grey_clip, too_short, prefix, kind, text, limit):
    def script(request):
        if request.body["max_tokens"] < 1000:
            return too_short
        return {"message": {"content": prefix + text, "reasoning": None if prefix else "Hm"}}

    model = scripted(kind, script)
    clip = grey_clip(range(3), examples=[[0, 9]])
    for pair in ([0, 1], [1, 2], [0, 1]):
        assert model.pair_scores(clip, np.array([pair]), "stack").tolist() == [0.5]
    assert [request.body["max_tokens"] for request in model.requests] == [limit, limit + 8192, limit + 8192]


def test_reasoning_can_be_denied(scripted, grey_clip):
    model = scripted(VLAC, lambda r: cut_off(content=""), reasoning_tokens=0)
    assert np.isnan(model.pair_scores(grey_clip([0, 1]), np.array([[0, 1]]), "stack")).all()
    assert len(model.requests) == 1


def test_soft_numbers_skip_the_tokens_of_reasoning(scripted, grey_clip):
    tokens = [{"<think>": 0}, {"9": 0}, {"</think>": 0}, {"\n": 0}, {"20": math.log(0.5), "40": math.log(0.5)}]
    model = scripted(VLAC, lambda r: tokens, soft=True)
    assert_allclose(model.progress(grey_clip([0, 1]), "stack"), [0, 0.3])


def test_a_model_that_refuses_a_temperature_is_asked_without(scripted, grey_clip, capsys):
    def script(request):
        if "max_tokens" in request.body:
            return reply({"error": {"message": "Use 'max_completion_tokens' instead."}}, 400)
        if "temperature" in request.body:
            return reply({"error": {"message": "Unsupported value: 'temperature' does not support 0"}}, 400)
        return "50"

    model = scripted(VLAC, script, retries=0)
    assert_allclose(model.progress(grey_clip(range(4)), "stack"), [0, 0.5, 0.75, 0.875])
    assert capsys.readouterr().err.count("refuses a temperature") == 1


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("server", ["failing", "silent"])
def test_ctrl_c_ends_retries_and_leaves_nothing_to_wait_for(scripted, grey_clip, concurrency, server):
    first = threading.Lock()
    released = threading.Event()

    def script(request):
        if first.acquire(blocking=False):
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
        if server == "silent":
            released.wait(60)
        return 503, "", {"Retry-After": "0.3"}

    model = scripted(VLAC, script, concurrency=concurrency, retries=1000)
    judge = Judge(model)
    earlier = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        list(judge.map(lambda first: judge.progress(grey_clip(range(first, first + 5)), "stack"), range(0, 50, 5)))
    for thread in set(threading.enumerate()) - earlier:
        if not thread.daemon:  # Python joins these before it exits
            thread.join(10)
            assert not thread.is_alive()
    released.set()
    time.sleep(0.2)
    sent = len(model.requests)
    time.sleep(0.5)
    assert len(model.requests) == sent


def test_a_background_thread_can_be_called_off_while_its_model_retries(scripted, grey_clip):
    called_off = threading.Event()
    judge = Judge(scripted(VLAC, lambda r: called_off.set() or (503, "", {"Retry-After": "30"}), retries=1))
    with ThreadPoolExecutor(1, initializer=cancel_on, initargs=(called_off,)) as background:
        scoring = background.submit(list, judge.map(lambda clip: judge.progress(clip, "stack"), [grey_clip([0, 1])]))
        assert isinstance(scoring.exception(timeout=20), CancelledError)
