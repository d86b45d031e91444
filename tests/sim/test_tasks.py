import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import UserError
from vla_rl._settings import envs
from vla_rl.evaluate import evaluation_specs
from vla_rl.sim._render.view import MUJOCO_CAMERAS
from vla_rl.sim._scenes import bddl
from vla_rl.sim._scenes.assets import ensure_assets, package_dir
from vla_rl.sim.tasks import PROTOCOLS, _table, resolve_tasks

SUITES = ["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"]
OBJECTS = _table()["objects"]
TASK = """(define (problem LIBERO_Tabletop_Manipulation)
  (:domain robosuite)
  (:language Put the bowl on the plate) ; a remark (with brackets
  (:regions
    (left (:target main_table) (:ranges ((-0.1 -0.2 0.0 -0.1))) (:yaw_rotation ((0 pi/2))))
    (right (:target main_table) (:ranges ((-0.1 0.1 0.0 0.2)))))
  (:fixtures main_table - table)
  (:objects bowl - akita_black_bowl plate - plate)
  (:init (On bowl main_table_left) (On plate main_table_right))
  (:goal (And (On bowl plate))))
"""


def test_the_table_has_liberos_own_order_and_instructions(run_python):
    code = """
import json, sys
from pathlib import Path
from vla_rl.sim._official.libero import import_libero
import_libero(Path(sys.argv[1]), opengl=False)
from libero.libero.benchmark import get_benchmark
print(json.dumps([[task.name, task.language] for suite in sys.argv[2:] for task in get_benchmark(suite)().tasks]))
"""
    official = json.loads(run_python(code, ensure_assets(), *SUITES).splitlines()[-1])
    assert [[task.stem, task.instruction] for task in resolve_tasks(SUITES)] == official and len(official) == 130


@pytest.mark.parametrize(
    ("protocol", "limit", "episodes", "seed", "draw"),
    [("openvla", 220, 50, 0, 7), ("simplevla_rl", 512, 50, 0, 0), ("lerobot", 280, 10, 1007, 0)],
)
def test_protocols(make_env, protocol, limit, episodes, seed, draw):
    env = make_env("libero_spatial/0", protocol=protocol)
    specs = evaluation_specs(env, "official", None)
    assert env.step_limits == [limit] and [spec.start for spec in specs] == list(range(episodes))
    assert (specs[7].scene_seed, specs[7].draw) == (seed, draw)


def test_every_official_task_file_passes_our_checks():
    for task in resolve_tasks(SUITES):
        path = package_dir("libero") / "libero" / "bddl_files" / task.suite / f"{task.stem}.bddl"
        text, instruction = bddl.read(path, OBJECTS)
        assert bddl.normalise(text, OBJECTS) == (text, instruction)


@pytest.mark.parametrize(
    "saved",
    [
        TASK.replace("\n", "\r\n").encode("utf-8-sig"),
        TASK.replace("\n", "\r").encode(),
        TASK.encode("utf-16"),
        TASK.upper().encode(),
        ("My task, caf\xe9 edition\n\n" + TASK.replace(" ", "\t")).encode("cp1252"),
    ],
)
def test_a_task_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "task.BDDL").write_bytes(saved)
    (task,) = resolve_tasks(tmp_path / "task.BDDL")
    assert (task.bddl, task.instruction) == (bddl.normalise(TASK, OBJECTS)[0], "put the bowl on the plate")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("plate))))", "plate)))", "line 1 is never closed"),
        ("plate))))", "plate)))))", "Line 10: this . closes nothing"),
        ("akita_black_bowl", "akita_bowl", "Did you mean akita_black_bowl"),
        ("(On bowl plate)", "(Under bowl plate)", "Unknown predicate 'under'"),
        ("(On bowl plate)", "(On bowl plat)", "Did you mean plate"),
        ("(On bowl plate)", "(On bowl)", "takes 2 names"),
        ("(And (On bowl plate))", "(And)", "goal is empty"),
        ("(On plate main_table_right)", "", "plate must be placed"),
        ("pi/2", "__import__", "not a number"),
        ("-0.1 0.1 0.0 0.2", "-0,1 0,1 0,0 0,2", "not a number"),
        ("-0.1 0.1 0.0 0.2", "0.1 0.1 0.0 0.2", "x_low y_low"),
        ("Tabletop", "Desktop", "Unknown problem"),
        ("(:goal", "(:gaol", "Did you mean :goal"),
    ],
)
def test_a_malformed_task_is_named_before_anything_is_built(make_env, tmp_path, old, new, message):
    (tmp_path / "task.bddl").write_text(TASK.replace(old, new))
    with pytest.raises(UserError, match=f"task.bddl: .*{message}"):
        make_env([tmp_path / "task.bddl"])


@given(
    st.lists(st.tuples(st.integers(0, len(TASK)), st.integers(0, 12), st.text("()- ;:\n.a1", max_size=4)), max_size=3)
)
def test_any_damage_gives_a_task_or_a_message(edits):
    text = TASK
    for at, length, inserted in edits:
        text = text[:at] + inserted + text[at + length :]
    with contextlib.suppress(UserError):
        normal = bddl.normalise(text, OBJECTS)
        assert bddl.normalise(normal[0], OBJECTS) == normal


def test_a_users_task_runs_but_has_no_official_starts(make_env, tmp_path):
    (tmp_path / "task.bddl").write_text(TASK)
    env = make_env([tmp_path / "task.bddl", "libero_object/0"], 2)
    assert env.reset(seed=0)[1]["instruction"][0] == "put the bowl on the plate"
    with pytest.raises(UserError, match="no official starts"):
        env.reset(options={"start": 0})


def test_a_goal_that_the_scene_cannot_have(make_env, tmp_path):
    (tmp_path / "task.bddl").write_text(TASK.replace("(On bowl plate)", "(Open plate)"))
    with pytest.raises(UserError, match=r"\(open plate\) needs a fixture"):
        make_env([tmp_path / "task.bddl"])


def test_the_settings_offer_the_protocols_and_cameras_that_exist():
    assert tuple(PROTOCOLS) == envs.PROTOCOLS
    assert tuple(MUJOCO_CAMERAS) == envs.CAMERAS


def test_task_names_are_checked_without_loading_the_simulator(run_python):
    code = """
import sys
from vla_rl.sim.tasks import resolve_tasks
print(len(resolve_tasks("libero_goal")), sorted({"mujoco", "numba", "torch"} & set(sys.modules)))
"""
    assert run_python(code).strip() == "10 []"
