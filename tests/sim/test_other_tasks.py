"""Other people's tasks: their goals, start files, folders and benchmarks."""

import shutil

import numpy as np
import pytest
import torch

from vla_rl import UserError
from vla_rl.evaluate import evaluation_specs
from vla_rl.rollout import collect
from vla_rl.sim import predicates
from vla_rl.sim._logic import Logic
from vla_rl.sim._render.corruptions import corrupt
from vla_rl.sim._scenes import goal_words, plus, plus_poses
from vla_rl.sim._scenes.assets import package_dir
from vla_rl.sim._scenes.start_files import read_starts
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.tasks import resolve_tasks
from vla_rl.types import EpisodeSpec

SOUP_IN_BASKET = "(In alphabet_soup_1 basket_1_contain_region)"


@pytest.fixture
def with_goal(tmp_path):
    """The first object task, with another goal."""
    (official,) = resolve_tasks("libero_object/0")
    text = (package_dir("libero") / f"libero/bddl_files/libero_object/{official.stem}.bddl").read_text()
    assert f"(And {SOUP_IN_BASKET})" in text

    def write(goal):
        (tmp_path / "mine.bddl").write_text(text.replace(f"(And {SOUP_IN_BASKET})", goal))
        return tmp_path / "mine.bddl"

    return write


def test_or_not_and_a_users_predicate_are_judged(make_env, with_goal, monkeypatch):
    monkeypatch.setattr(predicates, "OWN_PREDICATES", {})
    monkeypatch.setattr(goal_words, "OWN_PREDICATES", predicates.OWN_PREDICATES)
    monkeypatch.setattr("vla_rl.sim._logic.OWN_PREDICATES", predicates.OWN_PREDICATES)
    limit = [0.0]

    @predicates.register("Near")
    def near(scene, first, second):
        return np.linalg.norm(scene.position(first) - scene.position(second)) < limit[0]

    near_basket = "(Near alphabet_soup_1 basket_1_contain_region)"
    task = with_goal(f"(Or (In milk_1 basket_1_contain_region) (And {SOUP_IN_BASKET} (Not {near_basket})))")
    (solved,) = collect(make_env(), ScriptedExpert(), [EpisodeSpec(0, 0, placement=0)])
    env = make_env([task])
    for limit[0], succeeds in ((0.0, True), (1.0, False)):
        assert env.reset(options={"placement": 0})[1]["progress"][0] < 0.9
        info = env.step(solved.executed[None])[4]
        assert info["success"][0] == succeeds == (info["progress"][0] == 1) == (info["stage"][0] == "done")
    with pytest.raises(UserError, match="scripted expert knows only"):
        collect(env, ScriptedExpert(), [EpisodeSpec(0, 0, placement=0)])


def test_a_sequence_needs_each_step_to_come_true_in_turn():
    first, second = ({"words": [], "term": term} for term in range(2))
    logic = Logic(["sequence", first, second, second], None, None)
    memory = np.full((1, 3), np.nan)

    def hold(values, steps):
        return [logic.verdict(np.array(values), memory) for _ in range(steps)][-1]

    assert hold([0, 1], 50) == (False, 0)
    assert hold([1, 1], 50) == (False, 1 / 3)  # the second has held all along, and so was not brought about
    hold([1, 0], 16)
    assert hold([1, 1], 6) == (False, 2 / 3)
    hold([1, 0], 16)
    assert not hold([1, 1], 5).holds and hold([1, 1], 1) == (True, 1)


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ("(And\n(Inside milk_1 basket_1))", "Unknown predicate 'inside'.*register"),
        ("(Or\n(On milk_9 basket_1))", "milk_9"),
        ("(And\n(Not (Up milk_1) (Up milk_1)))", "Not takes one"),
    ],
)
def test_a_broken_goal_is_told_its_line(with_goal, goal, message):
    path = with_goal(goal)
    line = path.read_text().splitlines().index(goal.splitlines()[1]) + 1
    with pytest.raises(UserError, match=f"Line {line}: .*{message}"):
        resolve_tasks(path)


@pytest.mark.parametrize("folder", ["bddl-or-goal", "bddl-other-predicate"])
def test_other_benchmarks_goals_load_and_step(make_env, data_dir, folder):
    env = make_env([data_dir / "faults" / folder])
    env.reset(seed=0)
    info = env.step(np.zeros((1, 4, 7)))[4]
    assert info["steps"][0] == 4 and not info["success"][0] and info["progress"][0] < 0.6


def test_a_task_is_scored_on_its_own_start_file(make_env, data_dir):
    folder = data_dir / "faults" / "bddl-own-starts"
    starts = torch.load(next(folder.glob("*.pruned_init")), weights_only=True).numpy()
    env = make_env([folder])
    specs = evaluation_specs(env, "official", len(starts))
    assert [spec.start for spec in specs] == list(range(len(starts)))
    state = env.reset(options={"start": len(starts) - 1})[1]["sim_state"][0]
    np.testing.assert_allclose(state[10:12], starts[-1, 10:12], atol=0.005)


def test_a_copy_of_an_official_file_keeps_its_instruction(data_dir):
    (task,) = resolve_tasks(data_dir / "faults" / "bddl-copy-of-official")
    assert task.instruction == "open the middle drawer of the cabinet"


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda table: torch.tensor(table.T.copy()).T, list])
def test_start_files_are_read_as_torch_wrote_them(tmp_path, form):
    table = np.random.default_rng(0).random((3, 5))
    torch.save(form(table), tmp_path / "task.init")
    assert np.array_equal(read_starts(tmp_path / "task.init"), table)


def test_a_folder_is_a_suite_with_its_starts_in_the_tree_beside_it(make_env, with_goal, tmp_path):
    for tree in ("bddl_files", "init_files"):
        (tmp_path / tree / "suite").mkdir(parents=True)
    for name in ("b", "a"):
        shutil.copy(with_goal(SOUP_IN_BASKET), tmp_path / f"bddl_files/suite/{name}.bddl")
    torch.save(np.zeros((2, 9)), tmp_path / "init_files/suite/b.pruned_init")
    assert [task.start_count for task in resolve_tasks(tmp_path / "bddl_files/suite")] == [0, 2]
    with pytest.raises(UserError, match=r"have 9 numbers.*needs 110"):
        make_env([tmp_path / "bddl_files/suite"])
    with pytest.raises(UserError, match=r"no \.bddl file.*bddl_files/suite"):
        resolve_tasks(tmp_path / "bddl_files")
    assert resolve_tasks("libero_long") == resolve_tasks("libero_10")


def test_libero_pro_gives_the_instruction_of_its_file(make_env):
    assert resolve_tasks("libero_goal_task/0")[0].instruction == "open the bottom drawer of the cabinet"
    env = make_env("libero_goal_lan/7")
    info = env.reset(options={"start": 49})[1]
    assert info["instruction"] == ["switch on the stove"] and env.step_limits == [300]


def test_libero_plus_by_name(make_env):
    counts = [len(resolve_tasks(f"libero_goal_plus_{change}")) for change in plus.CHANGES]
    assert counts == [408, 409, 410, 379]  # as in the benchmark's own classification
    # The pose of its class MountedPanda1, less LIBERO's.
    worked = [0.02097405, -0.00583829, 0.02734903, 0.06431084, -0.00988726, -0.00988657, 0.06668320]
    np.testing.assert_allclose(plus_poses.home_offset(1), worked, atol=1e-7)

    stem = "open_the_middle_drawer_of_the_cabinet"
    names = [
        "libero_goal/0",
        f"libero_goal_plus_camera/{stem}_view_0_0_100_2_4_initstate_0",
        f"libero_goal_plus_noise/{stem}_view_0_0_100_0_0_initstate_0_noise_1",
        f"libero_goal_plus_language/{stem}_language_1_view_0_0_100_0_0_initstate_0",
        f"libero_goal_plus_robot/{stem}_view_0_0_100_0_0_initstate_1",
    ]
    obs, info = make_env(names, 5, ["agentview"], image_size=128).reset(options={"start": 0})
    assert [np.array_equal(frame, obs["agentview"][0]) for frame in obs["agentview"]] == [1, 0, 0, 1, 0]
    assert [np.array_equal(state, obs["state"][0]) for state in obs["state"]] == [1, 1, 1, 1, 0]
    assert info["instruction"][3] == "please make sure the middle drawer of the cabinet is open"


@pytest.mark.parametrize("kind", range(5))
def test_a_stronger_corruption_changes_more(kind):
    frame = np.kron(np.random.default_rng(0).integers(256, size=(16, 16, 3)), np.ones((8, 8, 1))).astype(np.uint8)
    weak, strong = (corrupt(frame, 10 * kind + strength, np.random.default_rng(1)) for strength in (1, 10))
    assert 0 < np.abs(weak - frame.astype(int)).mean() < np.abs(strong - frame.astype(int)).mean()
