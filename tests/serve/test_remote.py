"""The client, against a stand-in for openpi's server. tests/test_serve.py has it against ours."""

import json
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from vla_rl import UserError
from vla_rl._wire.packing import pack, unpack
from vla_rl.cli import main
from vla_rl.remote import RemotePolicy
from vla_rl.types import LIBERO_ACTIONS, Observation

OURS = {"format": 1, "cameras": {}, "image_size": None, "horizon": 2, "decoding": None, "trained_on": {}}
OURS |= {"batch_size": 4, "action_spec": asdict(LIBERO_ACTIONS)}


def echo(request, connection=None):
    """Ten actions: the state's first number, plus a hundredth for each step."""
    return {"actions": request["observation/state"][0] + np.arange(10)[:, None] / 100 + np.zeros(7)}


def observation(rows=1):
    frames = np.zeros((rows, 256, 256, 3), np.uint8)
    frames[:, :64, :64] = 200  # top left
    state = np.repeat(np.arange(rows, dtype=np.float32)[:, None], 8, 1)
    return Observation({"agentview": frames, "wrist": frames // 2}, state, ["go"] * rows, np.zeros((rows, 2), int))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stock(stack):
    """Start a server, and return its URL. `answer` gives a map, a frame as it is, or None for silence."""

    def start(answer=echo, greet=lambda: pack({}), **options):
        def talk(connection):
            with suppress(ConnectionClosed):
                if (greeting := greet()) is not None:
                    connection.send(greeting)
                for message in connection:
                    if (reply := answer(unpack(message), connection)) is not None:
                        connection.send(pack(reply) if isinstance(reply, dict) else reply)

        server = stack.enter_context(serve(talk, "127.0.0.1", 0, compression=None, max_size=None, **options))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"ws://127.0.0.1:{server.socket.getsockname()[1]}"

    return start


@pytest.fixture
def remote(stack):
    return lambda url, **settings: stack.enter_context(closing(RemotePolicy(url, **{"timeout": 20} | settings)))


def test_it_follows_openpis_libero_example(stock, remote):
    requests = []
    policy = remote(stock(lambda request, _: requests.append(request) or echo(request), lambda: pack({"pose": [0]})))
    assert (policy.image_size, policy.cameras, policy.action_spec) == (256, ("agentview", "wrist"), LIBERO_ACTIONS)
    assert policy.sample(observation(), True).actions[0, :, 0].tolist() == [0, 0.01, 0.02, 0.03, 0.04]
    (request,) = requests
    assert request.keys() == {"observation/image", "observation/wrist_image", "observation/state", "prompt"}
    assert request["prompt"] == "go" and request["observation/state"].shape == (8,)
    for name, bright in (("image", 200), ("wrist_image", 100)):
        frame = request[f"observation/{name}"]
        assert (frame.shape, frame.dtype) == ((224, 224, 3), np.uint8)
        assert (frame[:55, -55:] == bright).all() and not frame[:, :167].any() and not frame[57:].any()


def test_rows_go_in_parallel_and_come_back_in_order(stock, remote):
    together, used = threading.Barrier(3, timeout=10), set()

    def answer(request, connection):
        used.add(connection)
        time.sleep(0.01 * together.wait())
        return echo(request)

    actions = remote(stock(answer), connections=3, horizon=8).sample(observation(6), True).actions
    assert actions.shape == (6, 8, 7) and actions[:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5] and len(used) == 3


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("Traceback (most recent call last):\n  File x\nKeyError: \x1b[2J'state'\n", r"error: KeyError:  \[2J'state'$"),
        (b"\xc1", "does not speak openpi's protocol"),
        (pack([1]), "does not speak openpi's protocol"),
        ({"action": np.zeros((10, 7))}, "without an array of actions"),
        ({"actions": np.full((10, 7), "a")}, "without an array of actions"),
        ({"actions": np.zeros(7)}, r"shape \[7\], not \[horizon, 7\]"),
        ({"actions": np.zeros((15, 8))}, r"shape \[15, 8\]"),
        ({"actions": np.zeros((1, 10, 7))}, r"shape \[1, 10, 7\]"),
        ({"actions": np.zeros((3, 7))}, "Set policy.horizon=3"),
        ({"actions": np.full((10, 7), np.nan)}, "NaN"),
        ({"actions": np.zeros((400_000, 7))}, "broke off .*too big"),
    ],
    ids=range(11),
)
def test_a_bad_answer_for_one_row_is_one_error(stock, remote, reply, message):
    url = stock(lambda request, _: reply if request["observation/state"][0] == 1 else echo(request))
    with pytest.raises(UserError, match=f"^The policy server at {url} .*{message}"):
        remote(url).sample(observation(3), True)


def test_a_server_that_dies_is_an_error(stock, remote):
    policy = remote(stock(lambda _, connection: connection.socket.shutdown(socket.SHUT_RDWR)))
    with pytest.raises(UserError, match="broke off"):
        policy.sample(observation(2), True)


def test_a_late_answer_is_not_taken_for_the_next_one(stock, remote):
    late = threading.Event()

    def answer(request, _):
        return echo(request) if late.is_set() else late.wait(10) and {"actions": np.ones((10, 7))}

    policy = remote(stock(answer), timeout=0.5)
    with pytest.raises(UserError, match=r"no answer in 0\.5 s.*policy\.timeout"):
        policy.sample(observation(), True)
    late.set()
    assert policy.sample(observation(), True).actions[0, 0, 0] == 0


def test_a_server_that_is_absent_or_mute_is_an_error(stock):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"ws://127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(UserError, match=r"cannot be reached \(Connection refused\)"):
            RemotePolicy(url)
        port.listen()
        with pytest.raises(UserError, match="no answer"):
            RemotePolicy(url, timeout=0.1)
    with pytest.raises(UserError, match="no answer"):
        RemotePolicy(stock(greet=lambda: None), timeout=0.1)
    with pytest.raises(UserError, match="cannot be reached"):
        RemotePolicy(stock().replace("ws:", "wss:"), timeout=20)


def test_the_key_is_sent_as_openpi_sends_it_and_never_shown(stock, remote, monkeypatch):
    monkeypatch.setenv("POLICY_KEY", "s3cret")
    url = stock(lambda _, connection: f"ValueError: {connection.request.headers['Authorization']} is old")
    with pytest.raises(UserError, match=r"ValueError: Api-Key \*\*\* is old"):
        remote(url, api_key_env="POLICY_KEY").sample(observation(), True)
    with pytest.raises(UserError, match="must be the name of an environment variable") as caught:
        RemotePolicy(url, api_key_env="s3cret")
    assert "s3cret" not in str(caught.value)


def test_a_redirect_is_not_followed(stock):
    elsewhere = stock()

    def redirect(connection, request):
        response = connection.respond(307, "")
        response.headers["Location"] = elsewhere
        return response

    with pytest.raises(UserError, match="HTTP status 307"):
        RemotePolicy(stock(process_request=redirect))


@pytest.mark.parametrize("url", ["ws://me:s3cret@{}", "ws://{}/?key=s3cret", "http://{}/s3cret", "ws://{}s3cret"])
def test_a_bad_url_is_refused_and_not_quoted(stock, url):
    with pytest.raises(UserError, match="A policy's URL") as caught:
        RemotePolicy(url.format(stock().removeprefix("ws://")))
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("setting", [{"horizon": 0}, {"timeout": 0}, {"timeout": "long"}, {"connections": 65}])
def test_a_bad_setting_is_named(stock, setting):
    with pytest.raises(UserError, match=f"policy.{next(iter(setting))} must be"):
        RemotePolicy(stock(), **setting)


@pytest.mark.parametrize(
    "change", [{"format": 2}, {"cameras": 3}, {"horizon": "8"}, {"action_spec": {}}, {"trained_on": {"x": np.ones(1)}}]
)
def test_unreadable_conventions_are_an_error(stock, change):
    with pytest.raises(UserError, match="conventions that cannot be read"):
        RemotePolicy(stock(greet=lambda: pack({"vla_rl": OURS | change})))


def test_a_server_that_comes_back_with_other_conventions_is_an_error(stock, remote):
    greetings = [pack({}), pack({"vla_rl": OURS})]
    policy = remote(stock(greet=greetings.pop))
    policy.close()
    with pytest.raises(UserError, match="other conventions"):
        policy.sample(observation(), True)


def test_eval_scores_a_stock_server_and_scores_nothing_if_that_fails(stock, tmp_path, refusal):
    words = ["env.tasks=libero_object/0", "episodes=1", "env.num_envs=1", "env.max_steps=6", "policy.horizon=3"]
    assert main(["eval", f"policy={stock()}", *words, f"out={tmp_path / 'good'}"]) == 0
    protocol = json.loads((tmp_path / "good/result.json").read_text())["protocol"]
    assert (protocol["executed_horizon"], protocol["image_size"], protocol["decoding"]) == (3, 256, "the server's own")

    url = stock(lambda *_: "RuntimeError: out of memory")
    assert "out of memory" in refusal("eval", f"policy={url}", *words, f"out={tmp_path / 'bad'}")
    assert not (tmp_path / "bad").exists()
