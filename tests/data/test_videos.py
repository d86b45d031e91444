import json
import os
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data import read_episodes
from vla_rl.data._decode import _read_packets

KINDS = {
    "b-frames.mp4": {"g": "9", "bf": "3"},
    "short groups.MP4": {"g": "2"},
    "open groups.mov": {"x264-params": "open-gop=1:keyint=8:scenecut=0:b-adapt=0"},
    "hevc.mp4": {"codec": "libx265", "preset": "ultrafast", "x265-params": "keyint=8:log-level=none"},
    "av1.mp4": {"codec": "libsvtav1", "g": "2", "preset": "12"},
    "no count.mkv": {"g": "7"},
    "vp9.webm": {"codec": "libvpx-vp9", "g": "7", "deadline": "realtime"},
    "fragments.mp4": {"g": "7", "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "odd size.mp4": {"shape": (33, 65), "g": "7"},
    "uneven rate.mp4": {"times": np.cumsum(1 + np.arange(40) % 3).tolist(), "g": "7"},
    "trimmed.mp4": {"shown": [99] * 3 + list(range(40)), "times": range(-3, 40), "g": "7"},
    "old.avi": {"codec": "mpeg4"},
    "old.mpg": {"codec": "mpeg2video"},
}


@pytest.mark.parametrize("name", KINDS)
def test_any_frames_come_back_in_the_order_asked(tmp_path, film, numbers, name):
    (episode,) = read_episodes(film(tmp_path / name, **{"shown": range(40)} | KINDS[name]))
    assert (episode.name, episode.cameras, episode.length) == (name, ("main",), 40)
    assert [numbers(episode.frames("main", [index]))[0] for index in range(40)] == list(range(40))

    @settings(max_examples=15)
    @given(st.lists(st.integers(0, 39), max_size=8), st.sampled_from([None, 24]))
    def check(indices, size):
        frames = episode.frames("main", indices, size)
        assert frames.shape[1:3] == ((size, size) if size else KINDS[name].get("shape", (64, 64)))
        assert numbers(frames) == indices

    check()


def test_a_video_that_hides_its_last_frame_is_whole():
    """As an editor saved it: the last frame that is shown has hardly any duration."""
    packets = [
        SimpleNamespace(size=1, pts=400 * index, duration=16, is_keyframe=not index, is_discard=index == 3)
        for index in range(4)
    ]
    streams = SimpleNamespace(video=[SimpleNamespace(frames=4, duration=1200)])
    assert len(_read_packets(SimpleNamespace(streams=streams, demux=lambda _: packets), "edited.mp4")) == 3
    with pytest.raises(Unusable, match="ends after 3 of its 4 frames"):
        _read_packets(SimpleNamespace(streams=streams, demux=lambda _: packets[:3]), "cut.mp4")


def test_a_phone_video_is_turned_upright(tmp_path, film):
    path = film(tmp_path / "phone.mp4", [1], shape=(32, 64))  # a white bar on the left
    level, clockwise = (struct.pack(">5i", a << 16, b << 16, 0, -b << 16, a << 16) for a, b in ((1, 0), (0, 1)))
    head, mark, tail = path.read_bytes().partition(b"tkhd")
    path.write_bytes(head + mark + tail.replace(level, clockwise, 1))
    (frame,) = read_episodes(path)[0].frames("main", [0])
    assert frame.shape == (64, 32, 3) and frame[:6].min() > 200 and frame[10:].max() < 50


def test_threads_share_an_episode_and_leave_no_file_open(tmp_path, film, numbers):
    (episode,) = read_episodes(film(tmp_path / "a.mp4", range(60), g="10"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: numbers(episode.frames("main", [i]))[0], range(60))) == list(range(60))
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".mp4")]


def test_memory_is_that_of_the_frames_asked(tmp_path, film):
    (episode,) = read_episodes(film(tmp_path / "a.mp4", range(250), shape=(256, 256), preset="ultrafast"))
    tracemalloc.start()
    episode.frames("main", range(250), 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * 250 * 256 * 256 * 3


def test_bad_videos_are_listed_and_the_rest_are_read(tmp_path, film, numbers):
    root = tmp_path / "http: [a] 100%d #?\N{SNOWMAN}"
    sound = film(root / "10.mp4", range(60), muxer={"movflags": "faststart"})
    film(root / "deep/pipe:0.mp4")
    (root / "2.mp4").write_bytes(sound.read_bytes()[:-300])
    (root / "3.mp4").touch()
    (root / "4.mp4").write_text("ffconcat version 1.0\nfile 10.mp4\n")
    (root / "5.mp4").symlink_to("gone.mp4")
    (root / "loop").symlink_to(root)
    os.mkfifo(root / "6.mp4")
    for hidden in ("._10.mp4", ".trash/1.mp4", "__MACOSX/1.mp4"):
        film(root / hidden)
    *bad, good, deep = read_episodes(root)
    assert [episode.name for episode in bad] == ["2.mp4", "3.mp4", "4.mp4", "5.mp4"]
    for episode in bad:
        assert episode.fps is None
        with pytest.raises(Unusable, match=episode.name):
            episode.frames("main", [0])
    assert (deep.name, deep.length, good.fps, numbers(good.frames("main", [59]))) == ("deep/pipe:0.mp4", 3, 10, [59])
    with pytest.raises(Unusable, match=r"no camera 'wrist'. It has: main"):
        good.frames("wrist", [0])
    with pytest.raises(Unusable, match="no frame 60"):
        good.frames("main", [60])


def test_videos_named_after_cameras_are_one_episode(tmp_path, film, numbers):
    for number, name in enumerate(["a/wrist", "a/side", "a/front", "failure/front_001", "failure/front_002"]):
        film(tmp_path / f"{name}.mp4", [number])
    views, first, _ = read_episodes(tmp_path)
    assert [numbers(views.frames(camera, [0])) for camera in views.cameras] == [[2], [1], [0]]
    assert (views.name, first.name, first.success) == ("a", "failure/front_001.mp4", False)


def test_stills_of_any_kind_are_read_in_numeric_order(tmp_path, numbered, numbers):
    turned = Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(numbered(1, 40)).save(tmp_path / "f1.PNG")
    Image.fromarray(np.rot90(numbered(2))).save(tmp_path / "f2.jpg", exif=turned)
    Image.fromarray(numbered(3, 20, 128)).convert("L").save(tmp_path / "f3.png")
    Image.fromarray(numbered(10)).convert("RGBA").save(tmp_path / "f10.png")
    Image.fromarray(numbered(11)[..., 0].astype(np.uint16) * 200 + 1000).save(tmp_path / "f11.png")
    (tmp_path / "f12.png").write_text("not a picture")
    (episode,) = read_episodes(tmp_path)
    assert numbers(episode.frames("main", range(5))) == [1, 2, 3, 10, 11]
    assert episode.frames("main", [2]).shape == (1, 40, 64, 3)
    with pytest.raises(Unusable, match=r"f12\.png"):
        episode.frames("main", [5])


def test_shrinking_is_antialiased(tmp_path):
    Image.fromarray((255 * (np.indices((90, 90)).sum(0) % 2)).astype(np.uint8)).save(tmp_path / "0.png")
    assert np.ptp(read_episodes(tmp_path)[0].frames("main", [0], 10)) < 10


@pytest.mark.parametrize(("name", "message"), [("", "no episodes"), ("a.txt", "not a file of"), ("b", "no data set")])
def test_what_holds_no_episodes_is_refused(tmp_path, name, message):
    (tmp_path / "a.txt").touch()
    with pytest.raises(UserError, match=message):
        read_episodes(tmp_path / name)


def test_other_containers_are_read_too(tmp_path, film, numbers):
    names = ["a.3gp", "a.flv", "a.h264", "a.m2ts", "a.ts"]
    for name in names:
        film(tmp_path / name, range(5))
    (tmp_path / "joints.csv").write_text("obs.ts,elbow\n0,1\n")
    episodes = read_episodes(tmp_path)
    assert {episode.name: numbers(episode.frames("main", [4, 1])) for episode in episodes} == {
        key: [4, 1] for key in names
    }


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda frame: np.rot90(frame, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, 1, 0), lambda frame: frame.swapaxes(0, 1)),
        ((0, -1, -1, 0), lambda frame: np.rot90(frame, 2).swapaxes(0, 1)),
    ],
)
def test_a_mirroring_display_matrix_is_applied(tmp_path, matrix, shown):
    picture = np.zeros((32, 64, 3), np.uint8)
    picture[:16, :16] = 255
    with av.open(str(tmp_path / "a.mp4"), "w") as video:
        stream = video.add_stream("h264", 10, width=64, height=32)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")) + stream.encode())
    level, changed = (
        struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16) for a, b, c, d in ((1, 0, 0, 1), matrix)
    )
    head, mark, tail = (tmp_path / "a.mp4").read_bytes().partition(b"tkhd")
    (tmp_path / "a.mp4").write_bytes(head + mark + tail.replace(level, changed, 1))
    np.testing.assert_allclose(read_episodes(tmp_path)[0].frames("main", [0])[0], shown(picture), atol=30)


def test_a_video_in_which_nothing_moves_is_named_once(tmp_path, film, capsys):
    film(tmp_path / "moving.mp4", [0, 0, 0, 1])
    film(tmp_path / "covered.mp4", [0] * 4)
    for episode in [*read_episodes(tmp_path)] * 2:
        episode.frames("main", range(4))
    (warning,) = capsys.readouterr().err.splitlines()
    assert "nothing moves in covered.mp4" in warning


@pytest.mark.parametrize("name", ["a.mp4", "a.png", "a.hdf5"])
def test_a_git_lfs_pointer_gets_the_right_advice(tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(Unusable, match="git lfs pull"):
        read_episodes(tmp_path)[0].frames("main", [0])


def test_lerobot_evals_outcomes_come_from_its_results(tmp_path, film):
    """It films only the first episodes, and lists paths from wherever it was run."""
    paths = [f"outputs/eval/videos/libero_goal_3/eval_episode_{number}.mp4" for number in range(2)]
    metrics = {"successes": [False, True, True], "video_paths": paths}
    (tmp_path / "eval_info.json").write_text(json.dumps({"per_task": [{"metrics": metrics}]}))
    (tmp_path / "videos/libero_goal_3").mkdir(parents=True)
    for number in range(3):
        film(tmp_path / f"videos/libero_goal_3/eval_episode_{number}.mp4", range(3))
    assert [episode.success for episode in read_episodes(tmp_path)] == [False, True, None]
