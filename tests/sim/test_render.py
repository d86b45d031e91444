import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from vla_rl import UserError
from vla_rl.rollout import collect
from vla_rl.sim._render import egl, layers, occlusion
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.types import EpisodeSpec

CAMERAS = ("agentview", "wrist")


def error(a, b):
    return np.abs(a.astype(int) - b).mean()


def test_the_opengl_renderer_gives_the_official_frames_with_the_burner_lit(make_env, opengl):
    (episode,) = collect(make_env("libero_10/2"), ScriptedExpert(), [EpisodeSpec(0, 0, start=0)])
    knob_turned = episode.executed[None, : np.argmax(episode.progress >= 0.5) + 3]
    frames = {}
    for name, settings in {"official": {"engine": "official"}, "opengl": {"renderer": "opengl"}, "cpu": {}}.items():
        env = make_env("libero_10/2", 1, CAMERAS, **settings)
        before = env.reset(options={"start": 0})[0]["agentview"][0]
        frames[name] = env.step(knob_turned)[0]

        def red(frame):
            return ((frame[..., 0] > 150) & (frame[..., 1] < 60)).sum()

        assert red(frames[name]["agentview"][0]) > red(before) + 200, name
    for camera in CAMERAS:
        assert error(frames["opengl"][camera], frames["official"][camera]) < 0.05
        assert error(frames["cpu"][camera], frames["official"][camera]) < 2


@pytest.mark.parametrize("renderer", ["cpu", "opengl"])
def test_interleaved_tasks_and_looks_give_the_frames_of_solo_ones(make_env, request, renderer):
    if renderer == "opengl":
        request.getfixturevalue("opengl")
    settings = {"cameras": CAMERAS, "image_size": 64, "renderer": renderer, "perturb": ["textures", "camera"]}
    tasks = ["libero_object/0", "libero_goal/0"]
    mixed = make_env(tasks, 4, **settings).reset(options={"placement": [0, 0, 1, 1]})[0]
    solo = make_env(tasks[0], 1, **settings).reset(options={"placement": 1})[0]
    for camera in CAMERAS:
        np.testing.assert_array_equal(mixed[camera][2], solo[camera][0])


@pytest.mark.parametrize("size", [37, 100, 333])
def test_any_image_size_shows_the_same_picture(make_env, size):
    def thumbnails(image_size):
        obs = make_env("libero_goal/0", 1, CAMERAS, image_size=image_size).reset(options={"start": 0})[0]
        return np.array(
            [Image.fromarray(obs[camera][0]).resize((8, 8), Image.Resampling.BILINEAR) for camera in CAMERAS]
        )

    assert error(thumbnails(size), thumbnails(256)) < 4


def test_a_boxs_window_is_the_extent_of_its_part_in_front_of_the_camera():
    rng = np.random.default_rng(0)
    bounds = np.array([[-0.2, -0.1, -0.3], [0.2, 0.1, 0.3]])
    spared = 0
    for _ in range(200):
        pose = np.c_[Rotation.random(rng=rng).as_matrix(), rng.normal(0, 0.3, 3)]
        window = layers._window_of_box(bounds, pose, 50.0, 0.01, 64)
        points = rng.uniform(*bounds, (500, 3)) @ pose[:, :3].T + pose[:, 3]
        in_front = points[points[:, 2] >= 0.01]
        pixels = 32 + 50 * in_front[:, :2] / in_front[:, 2:]
        seen = pixels[((pixels >= 0) & (pixels < 64)).all(1)]
        assert (seen >= window[:2]).all() and (seen < window[2:]).all()
        spared += 0 < len(in_front) < 500 and (window[:2] >= window[2:]).any()
    assert spared > 10  # boxes that reach behind the camera, and are out of view


def test_a_triangle_is_hidden_only_behind_every_sample_near_it():
    depth = np.full((40, 48, 4), 2, np.float32)
    depth[39, 39, 3] = 0.5  # one far sample, in the last tile
    tiles = occlusion.empty_tiles(40)
    occlusion.measure(depth, tiles)

    def is_hidden(corner, inverse_depth):
        return occlusion.is_hidden((-9.0, 0.0, 0.1), (0.0, 5.0, 0.1), (corner, corner, inverse_depth), tiles)

    assert [is_hidden(30.0, 1.0), is_hidden(30.0, 3.0), is_hidden(39.9, 1.0)] == [True, False, False]


def test_openvlas_real_input_is_our_frame_mirrored(make_env, data_dir):
    real = np.load(data_dir / "openvla" / "sample_libero_spatial_observation.npz")
    env = make_env("libero_spatial/0", 50, CAMERAS, image_size=224)
    obs, info = env.reset(options={"start": range(50), "draw": range(50)})
    assert info["instruction"][0] == real["task_description"]
    assert (obs["state"].min(0) - 1e-3 <= real["state"]).all() and (real["state"] <= obs["state"].max(0) + 1e-3).all()
    nearest = np.linalg.norm(obs["state"] - real["state"], axis=1).argmin()
    for camera, key in (("agentview", "full_image"), ("wrist", "wrist_image")):
        frame = obs[camera][nearest]
        others = [error(other, real[key]) for other in (frame, frame[::-1], frame[::-1, ::-1])]
        assert error(frame[:, ::-1], real[key]) < min(others) / 3


@pytest.mark.parametrize(
    ("cuda_indices", "rank", "device"),
    [
        ([None, None, 0, None], 0, 2),  # CUDA_VISIBLE_DEVICES=5 leaves one GPU, which EGL lists third
        ([2, 0, 1, None], 2, 0),  # the two number the same GPUs in different orders
        ([None, 0], 3, 1),  # each rank sees only its own GPU
        ([None], 0, 0),  # software OpenGL
    ],
)
def test_the_egl_device_is_found_by_asking_not_by_cuda_index(cuda_indices, rank, device):
    assert egl.choose(cuda_indices, rank) == device


def test_a_cuda_index_beyond_the_egl_devices_does_no_harm(make_env, opengl, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.delenv("MUJOCO_EGL_DEVICE_ID", raising=False)
    assert make_env(cameras=["wrist"], image_size=32, engine="official").reset()[0]["wrist"].std() > 10
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "99")
    with pytest.raises(UserError, match="EGL has devices 0 to"):
        make_env(cameras=["wrist"], renderer="opengl")
