"""One camera's frame must reach a policy as the same pixels, from data, a simulator, a client and an arm."""

import io
import json
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vla_rl import UserError
from vla_rl._adapters.actor import actor_traits
from vla_rl._support.errors import Unusable
from vla_rl._support.framing import FILTERS, FITS, TURNS, Framing
from vla_rl._support.pixels import framed
from vla_rl._wire.packing import pack, unpack
from vla_rl.checkpoint import load_policy, save_policy
from vla_rl.cli import main
from vla_rl.data import LeRobotWriter, decoded, find_layout, read_episodes, read_framed
from vla_rl.deploy._deploy import _connect
from vla_rl.deploy._dry_run import first_observation
from vla_rl.policies import Mini
from vla_rl.real import load_profile
from vla_rl.real._images import decode
from vla_rl.rollout import collect
from vla_rl.sim.gym import GymEnv
from vla_rl.types import LIBERO_ACTIONS, EpisodeSpec, Observation

STATE = np.zeros(8, np.float32)
SIZE = 16


def picture(height, width, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def write_data(root, frames, framing=None):
    writer = LeRobotWriter(root, LIBERO_ACTIONS, {}, framing=framing)
    actions = np.random.default_rng(0).uniform(-1, 1, (len(frames), 7)).astype(np.float32)
    writer.add("go", {"observation.state": np.tile(STATE, (len(frames), 1)), "action": actions}, {"wrist": frames})
    writer.close()
    return read_episodes(root)[0]


def clone(data, out, *words):
    small = [f"image_size={SIZE}", "steps=2", "batch_size=2", "policy.width=32", "policy.horizon=1"]
    assert main(["sft", f"data={data}", f"out={out}", *small, *words]) == 0
    return load_policy(out)


@pytest.fixture(autouse=True)
def no_text_encoder(monkeypatch):
    monkeypatch.setattr("vla_rl.policies._mini.embed", lambda encoder, text: torch.ones(4))


class Still(gymnasium.Env):
    """It shows one frame, for one step."""

    action_space = spaces.Box(-1, 1, (7,))

    def __init__(self, frame):
        self.seen = {"x": STATE, "pixels": frame}
        self.observation_space = spaces.Dict(x=spaces.Box(-1, 1, (8,)), pixels=spaces.Box(0, 255, frame.shape, "u1"))

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 0.0, True, False, {"success": True}


def in_simulator(actor, frame):
    def make(task, rows):
        return gymnasium.vector.SyncVectorEnv([lambda: Still(frame)])

    settings = {"state": "x", "views": {"wrist": "pixels"}, "actions": "libero", "instruction": "go", "max_steps": 1}
    with closing(GymEnv(1, "still", simulator=make, image_size=SIZE, **settings)) as env:
        return collect(env, actor, [EpisodeSpec(task=0, seed=0, placement=0)], greedy=True, keep_images=True)[0]


def by_client(server, frame):
    """As openpi's client asks, with the wrist's frame mirrored."""
    connection = server.connect()
    connection.send(pack({"observation/wrist_image": frame[:, ::-1], "observation/state": STATE, "prompt": "go"}))
    return unpack(connection.recv(20))["actions"]


def on_arm(actor, frame, monkeypatch):
    callbacks = {}
    node = SimpleNamespace(subscribe=lambda topic, kind, callback, **qos: callbacks.setdefault(topic, callback))
    monkeypatch.setattr("vla_rl.real._transport.open_node", lambda profile: node)
    monkeypatch.setattr("vla_rl.real._actions.Actions.state", lambda *readings: STATE)
    monkeypatch.setattr("vla_rl.real._state.ArmState.position", None, raising=False)
    profile = load_profile("simulated")
    with ExitStack() as stack:
        (env,) = _connect([profile], actor, "go", 1, stack)
        height, width, _ = frame.shape
        fields = {"encoding": "rgb8", "width": width, "height": height, "step": 3 * width, "data": frame.ravel()}
        header = SimpleNamespace(stamp=SimpleNamespace(sec=1, nanosec=0))
        for topic in profile.cameras.values():
            callbacks[topic](SimpleNamespace(header=header, **fields))
        return actor.sample(first_observation(env), True).actions[0]


@pytest.mark.parametrize(
    ("shape", "words", "by_hand"),
    [
        ((48, 64), [], lambda image: image.resize((SIZE, SIZE), Image.Resampling.BILINEAR)),
        (
            (36, 64),
            ["framing.fit=pad"],
            lambda image: image.resize((SIZE, 9), Image.Resampling.BILINEAR).crop((0, -3, SIZE, 13)),
        ),
        (
            (36, 64),
            ["framing.fit=crop", "framing.crop.wrist=[0.25,0,1,1]", "framing.turn.wrist=90"],
            lambda image: image.crop((22, 0, 58, 36)).resize((SIZE, SIZE), Image.Resampling.BILINEAR).rotate(-90),
        ),
    ],
)
def test_one_frame_gives_one_action_everywhere(shape, words, by_hand, tmp_path, served, monkeypatch):
    recording = write_data(tmp_path / "data", np.stack([picture(*shape, seed) for seed in range(3)]))
    policy = clone(tmp_path / "data", tmp_path / "run", *words)
    frame = recording.frames("wrist", [0])[0]
    wanted = np.array(by_hand(Image.fromarray(frame)))[None]
    obs = Observation({"wrist": wanted}, STATE[None], ["go"], np.zeros((1, 2), np.int64))
    action = policy.sample(obs, True).actions[0]
    assert not np.array_equal(policy.sample(replace(obs, images={"wrist": wanted ^ 1}), True).actions[0], action)

    assert np.array_equal(read_framed(recording, "wrist", [0], actor_traits(policy).framing, "wrist"), wanted)
    server = served(policy)
    assert np.array_equal(by_client(server, frame), action)
    for actor in (policy, server.remote()):
        episode = in_simulator(actor, frame)
        assert np.array_equal(episode.images["wrist"][:1], wanted)
        assert np.array_equal(episode.actions[0], action)
        assert np.array_equal(on_arm(actor, frame, monkeypatch), action)


def test_stored_frames_are_put_upright_before_they_are_cropped(tmp_path):
    recording = write_data(tmp_path / "wide", np.stack([picture(SIZE, 2 * SIZE, seed) for seed in range(3)]))
    layout = find_layout([recording], None, SIZE, None, "mirrored", {"crop": {"wrist": [0, 0, 0.5, 1]}})
    with decoded([recording], layout, {}, tmp_path) as frames:
        stored = recording.frames("wrist", range(3))
        assert np.array_equal(frames.images["wrist"][np.arange(3)], stored[:, :, : SIZE - 1 : -1])


def test_recordings_are_not_cropped_twice(tmp_path):
    cropped = Framing(SIZE, crop={"wrist": [0, 0, 0.5, 1]}, turn={"wrist": 180})
    recording = write_data(tmp_path / "data", picture(SIZE, SIZE)[None], cropped)
    assert np.array_equal(read_framed(recording, "wrist", [0], cropped, "wrist"), recording.frames("wrist", [0]))
    assert find_layout([recording], {"hand": "wrist"}).framing.crop == {"hand": [0, 0, 0.5, 1]}
    with pytest.raises(Unusable, match="Keep the framing"):
        read_framed(recording, "wrist", [0], Framing(SIZE), "wrist")

    stretched = write_data(tmp_path / "teleop", picture(SIZE, 2 * SIZE)[None], Framing(SIZE))
    half = stretched.frames("wrist", [0])[:, ::-1, SIZE - 1 :: -1]
    assert np.array_equal(read_framed(stretched, "wrist", [0], cropped, "wrist"), half)
    with pytest.raises(Unusable, match="stretched to 16 px"):  # the camera's shape is lost
        read_framed(stretched, "wrist", [0], Framing(SIZE, fit="pad"), "wrist")


def test_a_checkpoint_with_no_framing_acts_as_it_did_and_can_be_given_one(new_policy, tmp_path, served, monkeypatch):
    save_policy(new_policy("gaussian"), tmp_path)
    frame = picture(48, 64)
    old = load_policy(tmp_path)
    server = served(old)
    assert not np.array_equal(by_client(server, frame), on_arm(old, frame, monkeypatch))
    server.stop()
    mended = load_policy(tmp_path, framing={"fit": "stretch"})
    assert np.array_equal(by_client(served(mended), frame), on_arm(old, frame, monkeypatch))
    with pytest.raises(UserError, match="Did you mean wrist"):
        load_policy(tmp_path, framing={"turn": {"wirst": 90}})


def test_a_change_to_one_camera_leaves_the_others_as_stored(tmp_path):
    policy = Mini(["go"], cameras=["agentview", "wrist"], image_size=SIZE, width=32, _text_vectors=torch.ones(1, 4))
    policy.framing = {"turn": {"agentview": 90, "wrist": 180}}
    save_policy(policy, tmp_path)
    assert actor_traits(load_policy(tmp_path, framing={"turn": {"wrist": 0}})).framing.turn == {"agentview": 90}


def test_a_large_jpeg_on_an_arm_is_close_to_its_whole_decoding():
    framing = Framing(64, crop={"wrist": [0.3, 0.1, 0.7, 0.9]})
    Image.fromarray(picture(720, 1280)).save(file := io.BytesIO(), "jpeg", quality=90)
    quick = decode(SimpleNamespace(format="jpeg", data=file.getvalue()), framing, "wrist")
    whole = framed(np.asarray(Image.open(file)), framing, "wrist")
    assert np.abs(quick.astype(int) - whole).mean() < 2


edges = st.lists(st.floats(0, 1), min_size=2, max_size=2, unique=True).map(sorted)


@given(st.integers(1, 40), st.integers(1, 40), edges, edges, *map(st.sampled_from, (FITS, FILTERS, TURNS)))
def test_any_frame_becomes_a_square_of_its_own_colour(height, width, across, down, fit, method, turn):
    crop = {"wrist": [across[0], down[0], across[1], down[1]]}
    framing = Framing.from_json({"size": 8, "fit": fit, "filter": method, "crop": crop, "turn": {"wrist": turn}})
    assert Framing.from_json(json.loads(json.dumps(framing.to_json()))) == framing
    square = framed(np.full((height, width, 3), 200, np.uint8), framing, "wrist")
    assert square.shape == (8, 8, 3)
    assert set(np.unique(square)) - {0 if fit == "pad" else None} == {200}


@pytest.mark.parametrize(
    ("word", "named"),
    [
        ("framing=pad", "is a mapping"),
        ("framing.fit=letterbox", "stretch, pad, crop"),
        ("framing.crop=[0,0,1,1]", "names its camera"),
        ("framing.crop.wrist=[0,0,640,480]", "from 0 to 1"),
        ("framing.crop.wrist=[0.5,0,0.5,1]", "is empty"),
        ("framing.turn.wrist=45", "90, 180 or 270"),
        ("framing.turn.front=90", "Choose from: wrist"),
    ],
)
def test_a_bad_framing_is_refused(word, named, tmp_path, refusal):
    write_data(tmp_path / "data", picture(SIZE, SIZE)[None])
    assert named in refusal("sft", f"data={tmp_path / 'data'}", f"out={tmp_path / 'run'}", word)


def test_a_clone_of_a_reported_data_set_answers_its_own_frames(data_dir, tmp_path, served):
    """Four episodes from a 4:3 camera, which only their pictures tell apart."""
    data = data_dir / "faults/serve-pads-what-sft-stretched/data"
    small = ["image_size=32", "steps=200", "batch_size=16", "policy.width=32", "policy.horizon=1"]
    assert (
        main(["sft", f"data={data}", "data.actions=libero", "data.orientation=upright", f"out={tmp_path}", *small]) == 0
    )
    connection = served(load_policy(tmp_path)).connect()
    answers = []
    for episode in read_episodes(data):
        frame = episode.frames("image", [0])[0]
        connection.send(
            pack({"observation/images/image": frame, "observation/state": STATE, "prompt": episode.instruction})
        )
        answers.append(unpack(connection.recv(20))["actions"][0, 0])
    assert answers == pytest.approx([-1, -1 / 3, 1 / 3, 1], abs=0.1)
