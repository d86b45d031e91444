"""Scripts that were written for LIBERO, on `vla_rl.sim.libero`."""

import copy
import pickle
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from vla_rl import UserError
from vla_rl.sim._render.camera import Camera
from vla_rl.sim._scenes.assets import ensure_assets
from vla_rl.sim.libero import DummyVectorEnv, OffScreenRenderEnv, SubprocVectorEnv, benchmark

SCRIPT = Path(__file__).parent / "programs" / "libero_script.py"
LAUNCHER = [sys.executable, "-m", "vla_rl.sim.libero"]
IDLE = [0, 0, 0, 0, 0, 0, -1]
OFFICIAL = """
import runpy, sys
from pathlib import Path
import numpy as np
from vla_rl.sim._official import libero
libero.import_libero(Path(sys.argv.pop(1)), opengl=True)
# robosuite 1.4 decodes a segmentation in uint8, which NumPy 2 no longer widens.
from robosuite.utils import binding_utils
class Wide(np.ndarray):
    def __mul__(self, factor):
        return np.asarray(self).astype(np.int64) * factor
class Numpy:
    def __getattr__(self, name):
        return getattr(np, name)
    def empty(self, shape, dtype):
        return np.empty(shape, dtype).view(Wide) if dtype == np.uint8 else np.empty(shape, dtype)
binding_utils.np = Numpy()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture
def run_both(run_python, opengl, tmp_path):
    def run(*words):
        run_python(OFFICIAL, ensure_assets(), SCRIPT, tmp_path / "official.npz", *words)
        subprocess.run([*LAUNCHER, SCRIPT, tmp_path / "ours.npz", *words], check=True)
        return dict(np.load(tmp_path / "ours.npz")), dict(np.load(tmp_path / "official.npz"))

    return run


def make_env(**settings):
    path = benchmark.get_benchmark("LIBERO_GOAL")().get_task_bddl_file_path(7)
    return OffScreenRenderEnv(bddl_file_name=path, camera_heights=32, camera_widths=32, **settings)


@pytest.fixture
def env():
    with closing(make_env()) as made:
        yield made


def test_an_unchanged_script_gets_liberos_values(run_both):
    ours, official = run_both()
    assert not ours.pop("has torch") and official.pop("has torch")
    assert list(ours) == list(official)
    for key, value in official.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(ours[key], value, atol=2e-6, err_msg=key)
        else:
            assert ours[key].tolist() == value.tolist(), key
    assert ours["after success/outcome"].all() and not ours["moved/outcome"].any()


def test_frames_depth_and_segmentation_are_liberos(run_both):
    ours, official = run_both("frames")
    assert list(ours) == list(official)
    near, far = official["planes"]
    for camera in ("agentview", "robot0_eye_in_hand", "frontview"):
        colours, depths, segments = (
            [record[f"moved/{camera}_{kind}"] for record in (ours, official)]
            for kind in ("image", "depth", "segmentation_instance")
        )
        assert all(own.shape == theirs.shape and own.dtype == theirs.dtype for own, theirs in (colours, depths))
        metres = [near / (1 - depth.astype(float) * (1 - near / far)) for depth in depths]
        agreement = np.mean(np.abs(metres[0] - metres[1]) < 0.002), np.mean(segments[0] == segments[1])
        print(camera, agreement, np.abs(colours[0] - colours[1].astype(int)).mean())
        assert np.abs(colours[0] - colours[1].astype(int)).mean() < 2, camera
        assert min(agreement) >= 0.99, (camera, agreement)
        assert len(np.unique(segments[1])) > 2


def test_frames_are_drawn_only_when_read_and_are_of_their_own_moment(env, monkeypatch):
    env.seed(0)
    at_once = env.reset()["agentview_image"]
    drawn = []
    colours = Camera.colours
    monkeypatch.setattr(Camera, "colours", lambda *arguments: drawn.append(1) or colours(*arguments))
    env.seed(0)
    unread = env.reset()
    for _ in range(5):
        last = env.step([1, 0, -1, 0, 0, 0, 1])[0]
    assert last["robot0_eef_pos"].shape == (3,) and not drawn
    readers = (dict, lambda obs: {**obs}, copy.deepcopy, lambda obs: pickle.loads(pickle.dumps(obs)))
    for read in (*readers, lambda obs: dict(obs.items()), lambda obs: obs | {}, lambda obs: {} | obs):
        assert np.array_equal(dict.get(read(unread.copy()), "agentview_image"), at_once)
    assert not np.array_equal(last.get("agentview_image"), at_once)


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda env: env.reset_from_xml_string("<mujoco/>"), "env.reset_from_xml_string"),
        (lambda env: env.sim.model.geom_rgba, "env.sim.model.geom_rgba"),
        (lambda env: env.sim.data.contact, "env.sim.data.contact"),
        (lambda env: setattr(env.robots[0].controller, "kp", 10), "controller.kp"),
        (lambda env: setattr(env.robots[0].controller, "use_delta", False), "use_delta=False"),
        (lambda env: make_env(controller="JOINT_POSITION"), "JOINT_POSITION"),
        (lambda env: make_env(camera_segmentations="element"), "element"),
    ],
)
def test_what_is_not_offered_is_named(env, use, named):
    with pytest.raises(UserError, match=f"{named}.*engine=official"):
        use(env)


def test_the_launcher_refuses_liberos_other_modules():
    done = subprocess.run([*LAUNCHER, "-c", "import libero.lifelong"], capture_output=True, text=True)
    assert "libero.lifelong is not offered" in done.stderr


def test_bad_states_and_actions_change_nothing(env):
    state = env.get_sim_state()
    for bad in (state[:-1], state * np.nan):
        with pytest.raises(UserError, match="79 numbers"):
            env.set_init_state(bad)
    for bad in (IDLE[:6], [np.nan] * 7):
        with pytest.raises(UserError):
            env.step(bad)
    with pytest.raises(ValueError, match="read-only"):
        env.sim.model.body_pos[1] = 0
    assert np.array_equal(env.get_sim_state(), state)


def test_each_subprocess_environment_has_its_own_generator(env):
    env.seed(8)
    env.reset()
    env.step(IDLE)
    with closing(SubprocVectorEnv([make_env] * 3)) as several, closing(DummyVectorEnv([make_env] * 2)) as in_turn:
        several.seed(7)
        several.reset()
        obs, rewards, dones, infos = several.step([IDLE] * 2, id=[1, 2])
        assert np.array_equal(several.get_sim_state()[1], env.get_sim_state())
        assert obs[0]["agentview_image"].shape == (32, 32, 3) and infos[1] == {"env_id": 2}
        assert rewards.shape == dones.shape == (2,)
        in_turn.set_init_state([env.get_sim_state()] * 2)
        assert np.array_equal(in_turn.get_sim_state()[1], env.get_sim_state())
