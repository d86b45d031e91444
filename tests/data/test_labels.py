import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data import read_episodes
from vla_rl.data._names import clean, natural, read_name

WORDS = st.lists(st.text("abé杯,;|\"'", min_size=1, max_size=5).map("x{}".format), max_size=4).map(" ".join)
OUTCOMES = {"1": True, "1.0": True, "YES": True, "Success": True, "0,0": False, "no": False, "FALSE": False, "": None}
HEADERS = [("video", "instruction", "success"), ("File Name", "TASK", "Outcome"), (" path", "prompt", "Success (0/1)")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for name in ("a.mp4", "b.mp4", "x/c.mp4", "x/d.mp4", "y/d.mp4"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()

    def read(table):
        (root / "labels.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        return {episode.name: episode for episode in read_episodes(root)}

    return read


@given(
    st.lists(st.tuples(WORDS, st.sampled_from(list(OUTCOMES))), min_size=3, max_size=3),
    st.sampled_from(HEADERS),
    st.permutations(range(3)),
    st.sampled_from([("a.mp4", "b.mp4", "x/c.mp4"), ("A.MP4", "./b", "c.mp4"), ("a", "/old/b.mp4", r"C:\v\x\c.mp4")]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([[], [["Robot videos, May"], []]]),
)
def test_a_table_reads_the_same_however_it_is_saved(
    read, labels, header, order, videos, separator, encoding, end, title
):
    rows = [header, *((video, *label) for video, label in zip(videos, labels, strict=True)), ("", "", "")]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end)
    writer.writerows(title + [[row[place] for place in order] for row in rows])
    episodes = list(read(text.getvalue().encode(encoding)).values())
    expected = [(words, OUTCOMES[outcome]) for words, outcome in labels] + [("", None)] * 2
    assert [(episode.instruction, episode.success) for episode in episodes] == expected


@given(st.text('ab.mp4,;"\n\r\0/\\10 x', max_size=40) | st.text(max_size=20) | st.binary(max_size=20), st.booleans())
def test_any_table_is_read_or_refused_with_a_message(read, body, headed):
    with suppress(UserError):
        read(b"video,task,success\n" * headed + (body if isinstance(body, bytes) else body.encode()))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("video,success\na.mp4,0.5", "line 2: '0.5' is not an outcome"),
        ("video,task\n\na.mp4,lift it, then stop", "line 3 has more cells"),
        ('video,task\na.mp4,"lift it\nb.mp4,drop it', "quotation mark"),
        ("video,success\na.mp4,1\na,0", "differ on the success of a.mp4"),
        ("video,success\nd.mp4,1", "x/d.mp4 or y/d.mp4"),
        ("video,success\n,1", "names no video"),
        ("video,success,Successful\na.mp4,1,0", "Rename one"),
        ("a.mp4,lift it,1", "no header"),
        ("video,task\na.mp4,café".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused(read, table, message):
    with pytest.raises(UserError, match=message):
        read(table)


def test_a_row_without_its_video_is_an_unusable_episode(read):
    episodes = read("video,task\ngone.mp4,lift it\n../a.mp4,lift it")
    assert len(episodes) == 7 and len(read("time,joint\n0,1")) == 5
    for name in ("gone.mp4", "../a.mp4"):
        with pytest.raises(Unusable, match="not in the folder"):
            episodes[name].frames("main", [0])


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("rollout_open_the_drawer_failure", ("open the drawer", False)),
        ("2025_01_01-10_00_00--episode=3--success=True--task=open_the_drawer", ("open the drawer", True)),
        ("rollout_put_the_bowl_on_the_plate_ep003_failure", ("put the bowl on the plate", False)),
        ("rollout_12_open_the_drawer_7_success", ("open the drawer", True)),
        ("task3_episode_10_stack_2_cups_failed_4", ("stack 2 cups", False)),
        ("2025-01-02_press_button_2_001", ("press button 2", None)),
        ("step=5--task=libero_10_task_0_trial_3--success=False--ran=77", ("", False)),
        ("step=5--task=open_the_drawer--success=True--ran=77", ("open the drawer", True)),
        ("failure_obj_-0.35_0.2_n_lift_significant_0_consec_grasp_False", ("", False)),
        ("success_obj_episode_0_moved_correct_obj_True", ("", True)),
        ("4f1c2a_success0", ("", False)),
        ("open_the_drawer_is_success_False_ep2", ("open the drawer", False)),
        ("0a1b2c3d-0000-4000-8000-0123456789ab_s1", ("", True)),
        ("0a1b2c3d-0000-4000-8000-0123456789ab_s0_pick", ("", False)),
        ("success=True_success=False", ("", None)),
        ("open_the_drawer_success_rate", ("open the drawer success rate", None)),
        ("success_12", ("", True)),
        ("success_0", ("", None)),
        ("success_then_failure", ("", None)),
        ("partial_success1", ("", None)),
        ("trial-7-SUCCESS", ("", True)),
        ("trial_no_success", ("", None)),
        ("my_first_video", ("", None)),
        ("take_2", ("", None)),
        ("IMG_0042", ("", None)),
    ],
)
def test_a_name_gives_only_what_it_clearly_says(stem, expected):
    assert read_name(stem) == expected


@given(WORDS, st.text())
def test_an_instruction_comes_out_of_a_printed_tensor(words, anything):
    assert clean(f"tf.Tensor({words.encode()!r}, shape=(), dtype=string)") == clean(f" {words}\n") == words
    assert clean(anything) == clean(anything).strip()
    read_name(anything)


@given(st.lists(st.integers(0, 10**6), unique=True))
def test_numbers_in_names_sort_by_value(values):
    assert sorted((f"f{value}.png" for value in values), key=natural) == [f"f{value}.png" for value in sorted(values)]
