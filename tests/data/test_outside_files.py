"""Files that other projects published, opened as they are."""

import csv

import imageio.v3 as iio
import numpy as np
import pytest

from vla_rl.data import read_episodes

DOPAMINE, VIEWS = ("cam_high", "cam_left_wrist"), ("view_0", "view_1", "view_2")
BOWL = "black bowl between the plate and the ramekin and place it on the plate"


@pytest.mark.parametrize(
    ("source", "count", "first"),
    [
        ("libero-rollouts", 15, (f"pick up the {BOWL}", False, ("main",), 220)),
        ("libero-teleop", 2, (f"pick the akita {BOWL}", None, ("agentview", "wrist"), 1809)),
        ("droid/train_1.mp4", 1, ("Put the blue block in the green bowl", True, ("main",), 89)),
        ("robometer-clips", 3, ("berkeley rpt stack cup", None, ("main",), 32)),
        ("robo-dopamine", 2, ("clean the table", None, DOPAMINE, 1277)),
        ("robo-dopamine/episode_001", 1, ("clean the table", None, DOPAMINE, 1277)),
        ("robo-dopamine/episode_002/cam_high.mp4", 1, ("clean the table", None, ("main",), 1715)),
        ("vlac-stills", 2, ("", None, VIEWS, 6)),
        ("vlac-stills/images/ref", 1, ("", None, VIEWS, 6)),
        ("lerobot-v2", 5, ("pick the pear from the counter and place it in the plate", True, ("ego_view",), 416)),
        ("lerobot-v3", 1, ("", None, ("exterior_image_2_left",), 722)),
    ],
)
def test_it_opens(data_dir, source, count, first):
    episodes = read_episodes(data_dir / source)
    assert len({episode.name for episode in episodes}) == count
    episode = episodes[0]
    assert (episode.instruction, episode.success, episode.cameras, episode.length) == first
    assert len(episode.keyframes) == 16 * ("dopamine" in source)
    for camera in episode.cameras:
        start, end = episode.frames(camera, [0, episode.length - 1], 32)
        assert start.std() > 10 and (start != end).any()


def test_droid_has_the_labels_of_its_table(data_dir):
    with (data_dir / "droid/episodes.csv").open() as file:
        expected = {row["video"]: (row["instruction"], row["success"] == "1") for row in csv.DictReader(file)}
    assert {e.name: (e.instruction, e.success) for e in read_episodes(data_dir / "droid")} == expected


def test_seeking_gives_the_frames_that_playing_does(data_dir):
    played = iio.imread(next(data_dir.glob("lerobot-v2/videos/*/*/episode_000004.mp4")), plugin="pyav")
    indices = [327, 260, 249, 3]
    np.testing.assert_array_equal(
        read_episodes(data_dir / "lerobot-v2")[4].frames("ego_view", indices), played[indices]
    )


def test_vlac_stills_are_ordered_by_their_frame_number(data_dir):
    folder = data_dir / "vlac-stills/images/test"
    expected = [iio.imread(folder / f"595-{frame}-565-1.jpg") for frame in (6, 44, 134, 139, 292, 354)]
    np.testing.assert_array_equal(read_episodes(folder)[0].frames("view_1", range(6)), expected)
