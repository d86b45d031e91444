import base64
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import venv
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from vla_rl import UserError
from vla_rl._support.files import atomic, cache_dir, exclusive
from vla_rl._wire.packing import pack, unpack
from vla_rl.checkpoint import load_policy
from vla_rl.evaluate import evaluation_specs
from vla_rl.rollout import collect
from vla_rl.serve import serve
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.steering import Steered
from vla_rl.types import LIBERO_ACTIONS, Observation, Sample

CAMERAS = {"agentview": "image", "wrist": "wrist_image"}


class Spy:
    """Every action is the state's first number. Some prompts make it misbehave."""

    action_spec, horizon = LIBERO_ACTIONS, 2

    def __init__(self, cameras=tuple(CAMERAS), image_size=32):
        self.cameras, self.image_size = cameras, image_size
        self.seen, self.busy, self.released = [], threading.Event(), threading.Event()

    def sample(self, obs, greedy):
        self.seen.append((obs, greedy))
        if "wait" in obs.instruction:
            self.busy.set()
            assert self.released.wait(20)
        if "crash" in obs.instruction:
            raise RuntimeError("/a/private/path")
        actions = obs.state[:, :1, None] + np.zeros((2, 7), np.float32)
        actions[np.equal(obs.instruction, "nan")] = np.nan
        return Sample(actions, done=np.equal(obs.instruction, "done"))


@pytest.fixture(scope="module")
def openpi():
    """Calls a function of openpi_driver.py. openpi-client needs NumPy 1, so it has an environment of its own."""
    if sys.version_info >= (3, 13):
        pytest.skip("NumPy 1 is not built for this Python")
    home = cache_dir() / f"openpi-client-0.1.2-{sys.implementation.cache_tag}"
    with exclusive(home):
        if not home.exists():
            with atomic(home) as scratch:
                venv.create(scratch, symlinks=True)
                pip = [sys.executable, "-m", "pip", "--python", scratch / "bin/python", "--disable-pip-version-check"]
                wanted = ["openpi-client==0.1.2", "typing-extensions"]  # it imports the second, and does not ask for it
                subprocess.run([*pip, "install", "--quiet", "--no-compile", *wanted], check=True)
    command = [home / "bin/python", "-I", Path(__file__).with_name("openpi_driver.py")]
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as driver:

        def call(name, **arguments):
            print(json.dumps([name, arguments]), file=driver.stdin, flush=True)
            return json.loads(driver.stdout.readline())

        yield call
        driver.kill()


def raw(frame):
    """One of our frames as LIBERO renders it, upside down, for the pipe."""
    return {"raw": base64.b64encode(frame[::-1].tobytes()).decode(), "shape": frame.shape}


def stock_query(obs, info):
    frames = {name: raw(obs[camera][0]) for camera, name in CAMERAS.items()}
    return {"frames": frames, "state": obs["state"][0].tolist(), "prompt": info["instruction"][0]}


def request(value=0.0, prompt="go", **changes):
    entries = {"state": np.full(8, value)} | dict.fromkeys(CAMERAS.values(), np.zeros((8, 8, 3), np.uint8)) | changes
    return {f"observation/{name}": entry for name, entry in entries.items() if entry is not None} | {"prompt": prompt}


def ask(connection, message):
    connection.send(pack(message) if isinstance(message, dict) else message)
    return answer(connection)


def answer(connection):
    """The reply, or the text of an error, after which the server must have closed as openpi's does."""
    if isinstance(reply := connection.recv(20), bytes):
        return unpack(reply)
    with pytest.raises(ConnectionClosed) as closed:
        connection.recv(20)
    assert closed.value.rcvd.code == 1011
    return reply


def test_the_stock_client_drives_the_command_through_an_episode(cloned, openpi, make_env, tmp_path):
    command = [sys.executable, "-m", "vla_rl", "serve", f"policy={cloned}", "port=0", "api_key_env=POLICY_KEY"]
    environment = os.environ | {"POLICY_KEY": "s3cret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, cwd=tmp_path) as server:
        try:
            line = server.stderr.readline()
            assert line.startswith("Listening on ws://127.0.0.1:")
            port = int(line.rpartition(":")[2])
            assert "401" in openpi("connect", port=port, key="wrong")["raised"]
            told = openpi("connect", port=port, key="s3cret")["vla_rl"]
            assert (told["image_size"], told["horizon"], told["trained_on"]["tasks"]) == (32, 8, ["libero_object/0"])

            env, policy = make_env(cameras=tuple(CAMERAS), image_size=256), load_policy(cloned, "cpu")
            obs, info = env.reset(seed=0, options={"start": 0})
            small, _ = make_env(cameras=tuple(CAMERAS), image_size=32).reset(seed=0, options={"start": 0})
            local = policy.sample(Observation(small, small["state"], info["instruction"], np.zeros((1, 2), int)), True)
            replies, over = [], False
            while not over:
                replies.append(openpi("infer", **stock_query(obs, info)))
                obs, _, terminated, truncated, info = env.step([replies[-1]["actions"][:5]])
                over = terminated[0] or truncated[0]
            np.testing.assert_allclose(replies[0]["actions"], local.actions[0], atol=0.15)  # drawn at two sizes
            assert [list(reply["server_timing"]) for reply in replies[:2]] == [
                ["infer_ms"],
                ["infer_ms", "prev_total_ms"],
            ]
            assert 0 < replies[0]["policy_timing"]["infer_ms"] < replies[0]["server_timing"]["infer_ms"]

            refused = openpi("infer", **stock_query(obs, info) | {"state": [0.0] * 3})["raised"]
            assert refused.startswith("RuntimeError: Error in inference server") and "8 numbers, not 3" in refused
            assert "vla_rl" in openpi("connect", port=port, key="s3cret")
            server.send_signal(signal.SIGTERM)
            assert (server.wait(20), server.stderr.read()) == (0, "Stopped.\n")
        finally:
            server.kill()
    assert not list(tmp_path.iterdir())


def test_the_stock_clients_frames_reach_the_policy_as_its_own_renders(served, openpi, make_env):
    spy = Spy(image_size=64)
    openpi("connect", port=served(spy).port)
    large, small = (make_env(cameras=tuple(CAMERAS), image_size=size) for size in (256, 64))
    openpi("infer", **stock_query(*large.reset(seed=0, options={"start": 0})))
    wanted, _ = small.reset(seed=0, options={"start": 0})
    for camera in CAMERAS:
        got = spy.seen[0][0].images[camera].astype(float)
        error, mirrored = (np.abs(frames - wanted[camera]).mean() for frames in (got, got[:, :, ::-1]))
        assert error < 6 and mirrored > 2 * error
    assert spy.seen[0][0].state.tolist() == wanted["state"].tolist()


@pytest.mark.parametrize(
    "expression",
    [
        "{'observation/image': np.arange(600).astype('u1').reshape(10, 20, 3)[::-1], 'prompt': 'caf\\xe9'}",
        "[np.ones((2, 3), 'f4').T, np.arange(3, dtype='>i8'), np.zeros((0, 7)), np.array(True), np.array(['ab'])]",
        "{'a': [np.float32(0.1), np.float64(0.1), np.uint8(3), np.True_, np.str_('x')], 'b': (None, -1, 0.5, b'x')}",
    ],
    ids=range(3),
)
def test_the_wire_format_is_the_stock_clients_byte_for_byte(openpi, expression):
    theirs = bytes.fromhex(openpi("pack", expression=expression))
    assert pack(eval(expression)) == theirs == pack(unpack(theirs))


@pytest.mark.parametrize("shape", [(256, 256, 3), (120, 160, 3), (301, 200, 3)])
def test_our_client_prepares_frames_as_the_stock_client_does(served, openpi, monkeypatch, shape):
    spy = Spy(image_size=None)
    monkeypatch.setattr(
        "vla_rl.serve._server.pack", lambda value: pack({} if "vla_rl" in value else value)
    )  # as openpi's
    server = served(spy)
    frames = np.random.default_rng(0).integers(256, size=(1, *shape), dtype=np.uint8)
    obs = Observation(dict.fromkeys(CAMERAS, frames), np.zeros((1, 8)), ["go"], np.zeros((1, 2), int))
    server.remote(horizon=2).sample(obs, True)
    sent = spy.seen[0][0].images["wrist"][0, :, ::-1]
    assert sent.tobytes() == base64.b64decode(openpi("prepare", **raw(frames[0])))


@pytest.mark.parametrize("mode", ["greedy", "sampled", "steered"])
def test_a_remote_policy_plays_exactly_the_local_episodes(served, cloned, make_env, mode):
    policy = load_policy(cloned, "cpu")
    actor = Steered(policy, None, 4) if mode == "steered" else policy
    remote = served(actor, greedy=mode != "greedy").remote()  # the client's word counts
    for name in ("cameras", "image_size", "action_spec", "horizon", "trained_on"):
        assert getattr(remote, name) == getattr(policy, name)
    assert getattr(remote, "decoding", None) == getattr(actor, "decoding", None)
    env = make_env(num_envs=3, cameras=policy.cameras, image_size=32, max_steps=24)
    specs = evaluation_specs(env, "official", 4)
    here, there = (collect(env, player, specs, greedy=mode == "greedy") for player in (actor, remote))
    for own, other in zip(here, there, strict=True):
        assert own.actions.shape == (3, 8, 7)
        assert np.array_equal(own.actions, other.actions) and np.array_equal(own.state, other.state)


def test_our_client_splits_a_batch_that_is_too_large_for_the_server(served, monkeypatch):
    spy = Spy(("front", "wrist"))
    frames = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    state, keys = np.repeat(np.arange(5.0)[:, None], 8, 1), np.arange(10).reshape(5, 2)
    obs = Observation(dict.fromkeys(spy.cameras, frames), state, ["go", "go", "go", "done", "go"], keys)
    remote = served(spy, batch_size=3).remote(horizon=1, connections=1)
    sample = remote.sample(obs, False)
    assert sample.actions[..., 0].tolist() == [[0], [1], [2], [3], [4]] and sample.done.tolist() == [0, 0, 0, 1, 0]
    assert np.array_equal(np.concatenate([seen.keys for seen, _ in spy.seen]), keys)
    assert all(np.array_equal(spy.seen[0][0].images[camera], frames[:3]) for camera in spy.cameras)
    monkeypatch.setattr("vla_rl._wire.openpi.MAX_MESSAGE_BYTES", 15_000)
    remote.sample(obs, False)
    assert [len(seen.state) for seen, _ in spy.seen] == [3, 2, 2, 2, 1]


def test_frames_are_padded_and_may_be_floats_with_channels_first(served):
    spy = Spy(("front", "wrist"), 8)
    server = served(spy)
    connection = server.connect()
    told = server.metadata["vla_rl"]
    assert told["cameras"] == {"front": "observation/images/front", "wrist": "observation/wrist_image"}
    assert told["mirrored"] == ["wrist"]
    frame = np.arange(96, dtype=np.uint8).reshape(4, 8, 3)
    ask(connection, request(state=[0] * 8, wrist_image=frame.transpose(2, 0, 1) / 255, **{"images/front": frame}))
    padded, images = np.pad(frame, [(2, 2), (0, 0), (0, 0)]), spy.seen[0][0].images
    assert np.array_equal(images["front"][0], padded) and np.array_equal(images["wrist"][0], padded[:, ::-1])


def test_stock_clients_get_distinct_keys_and_the_servers_decoding(served):
    spy = Spy()
    server = served(spy, greedy=False)
    for connection in [server.connect(), server.connect()] * 2:
        assert ask(connection, request())["actions"].shape == (2, 7)
    assert len({tuple(obs.keys[0]) for obs, _ in spy.seen}) == 4 and not any(greedy for _, greedy in spy.seen)


def crowd(server, spy, messages):
    """The answers to messages that arrive in this order while the policy is busy."""
    first, *others = (server.connect() for _ in range(len(messages) + 1))
    first.send(pack(request(prompt="wait")))
    assert spy.busy.wait(20)
    for count, (connection, message) in enumerate(zip(others, messages, strict=True), 1):
        connection.send(pack(message))
        server.await_queued(count)
    assert server.health() == (200, b"OK\n")
    spy.released.set()
    return [answer(connection) for connection in others]


def test_waiting_clients_share_a_batch_while_health_is_answered(served):
    spy = Spy()
    messages = [request(0), request(1) | {"vla_rl/greedy": False}, request(2), request(3), request(4)]
    replies = crowd(served(spy, batch_size=3), spy, messages)
    assert [reply["actions"][0, 0] for reply in replies] == [0, 1, 2, 3, 4]
    batches = [(obs.state[:, 0].tolist(), greedy) for obs, greedy in spy.seen[1:]]
    assert batches == [([0, 2, 3], True), ([1], False), ([4], True)]


@pytest.mark.parametrize(("prompt", "message"), [("crash", r"failed on this request (RuntimeError)"), ("nan", "NaN")])
def test_a_request_that_fails_the_policy_spares_its_batch(served, prompt, message):
    spy = Spy()
    before, error, after = crowd(served(spy), spy, [request(1), request(2, prompt), request(3)])
    assert len(spy.seen[1][0].state) == 3 and (before["actions"][0, 0], after["actions"][0, 0]) == (1, 3)
    assert message in error and "private" not in error


def test_bad_requests_get_an_error_and_the_server_goes_on(served):
    spy = Spy()
    server = served(spy)
    bystander = server.connect()
    for message, cause in [
        ("hello", "not text"),
        (pack(request())[:-3], "cannot be read"),
        (pack([0] * 30_000), "cannot be read"),
        (pack([1]), "must be a map"),
        (bytes(17 << 20), "16 MiB"),
        (request(wrist_image=None), "lacks observation/wrist_image"),
        (request(image="frame"), "observation/image must be an array"),
        (request(image=np.zeros((8, 8, 4), np.uint8)), "[height, width, 3]"),
        (request(image=np.zeros((0, 8, 3), np.uint8)), "1 to 2048 px"),
        (request(image=np.zeros((2049, 1, 3), np.uint8)), "1 to 2048 px"),
        (request(image=np.full((8, 8, 3), np.nan)), "floats from 0 to 1"),
        (request(image=np.full((8, 8, 3), 255.0)), "floats from 0 to 1"),
        (request(image=np.zeros((8, 8, 3), int)), "uint8"),
        (request(np.nan), "NaN"),
        (request(1e300), "infinity"),
        (request(state=np.zeros((1, 8))), "flat array"),
        (request(state=np.zeros(257)), "flat array"),
        (request(state=["a"]), "flat array"),
        (request(prompt=3), "prompt must be text"),
        (request(prompt="a" * 1001), "1000 characters"),
        (request() | {"vla_rl/key": [-1, 0]}, "vla_rl/key"),
        (request() | {"vla_rl/greedy": np.ones(2)}, "vla_rl/greedy"),
        ({"vla_rl/rows": [request()] * 17}, "1 to 16 observations"),
        ({"vla_rl/rows": [3]}, "1 to 16 observations"),
    ]:
        error = ask(server.connect(), message)
        assert cause in error and "\n" not in error
    assert not spy.seen
    assert ask(bystander, request(5, "a" * 1000, image=np.zeros((2048, 1, 3), np.uint8)))["actions"][0, 0] == 5


def test_clients_past_the_limit_are_refused_until_one_leaves(served):
    server = served(Spy(), max_clients=1)
    first = server.connect()
    with pytest.raises(UserError, match="takes no more clients"):
        server.remote()
    assert server.health()[0] == 200
    first.close()
    for _ in range(100):
        with suppress(InvalidStatus):
            assert "actions" in ask(server.connect(), request())
            return
        time.sleep(0.01)
    pytest.fail("The place was never given back.")


def test_a_key_guards_all_but_the_health_check(served, monkeypatch):
    monkeypatch.setenv("RIGHT", "s3cret")
    monkeypatch.setenv("WRONG", "s3cre")
    server = served(Spy(), api_key_env="RIGHT")
    with pytest.raises(UserError, match="asks for a key"):
        server.remote()
    with pytest.raises(UserError, match="refused the key"):
        server.remote(api_key_env="WRONG")
    assert server.health()[0] == 200 and server.remote(api_key_env="RIGHT").horizon == 2


@pytest.mark.parametrize(("variable", "warned"), [(None, True), ("POLICY_KEY", False)])
def test_it_warns_beyond_loopback_without_a_key(served, monkeypatch, variable, warned):
    monkeypatch.setenv("POLICY_KEY", "s3cret")
    monkeypatch.setattr(socket.socket, "getsockname", lambda _: ("0.0.0.0", 8000))  # it is in fact bound to loopback
    assert served(Spy(), api_key_env=variable).said[0].startswith("Warning") == warned


def test_stopping_ends_a_request_that_is_under_way(served):
    spy = Spy(())
    server = served(spy)
    remote = server.remote()
    spy.sample = lambda obs, greedy: signal.default_int_handler(signal.SIGINT, None)
    with pytest.raises(UserError, match=r"broke off .*going away"):
        remote.sample(Observation({}, np.zeros((1, 8)), ["go"], np.zeros((1, 2), int)), True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"port": 70000}, "port must be"),
        ({"host": None}, "host must be"),
        ({"greedy": "yes"}, "greedy must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"max_clients": 0}, "max_clients must be"),
        ({"api_key_env": "s3cret"}, "^api_key_env must be the name of an environment variable"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        serve(Spy(), **{"port": 0} | settings)


def test_a_port_in_use_is_refused(served):
    with pytest.raises(UserError, match=r"address already in use\. Choose another"):
        serve(Spy(), port=served(Spy()).port)


def test_the_scripted_expert_is_refused(refusal):
    assert "simulator's state" in refusal("serve", "policy=scripted", "port=0")
    with pytest.raises(UserError, match="simulator's state"):
        serve(Steered(ScriptedExpert(), None), port=0)
