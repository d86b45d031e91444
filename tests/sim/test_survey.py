"""What `model=libero` is trained on, against the environment's own reports and frames."""

from contextlib import closing

import numpy as np
import pytest

from vla_rl.sim._render.camera import Camera, instances
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.expert import ScriptedExpert
from vla_rl.sim.play import demonstrate, play
from vla_rl.sim.survey import survey_of
from vla_rl.types import Observation


def expert_episode(task):
    """The environment's infos, from the start to the expert's success."""
    expert = ScriptedExpert()
    with closing(LiberoEnv(tasks=[task], cameras=[])) as env:
        obs, info = env.reset(options={"start": 0})
        infos = [info]
        while not info["success"][0]:
            seen = Observation({}, obs["state"], info["instruction"], np.zeros((1, 2), int), info)
            obs, _, _, truncated, info = env.step(expert.sample(seen).actions)
            assert not truncated[0]
            infos.append(info)
    return infos


@pytest.mark.parametrize("task", ["libero_goal/1", "libero_goal/0", "libero_object/0"])
def test_the_tasks_own_goal_has_the_environments_progress_and_no_other_ends_met(task):
    survey = survey_of(task)
    infos = expert_episode(task)
    states = np.array([info["sim_state"][0][1 : 1 + survey.bundle.model.nq] for info in infos])
    values = survey.read(states, infos[0]["fixtures"][0]).values
    (own,) = survey.own_goals
    assert np.abs(values[:, own] - [info["progress"][0] for info in infos]).mean() < 0.02
    assert np.flatnonzero((values[-1] == 1) & (values[0] < 1)).tolist() == [own]


@pytest.mark.parametrize("task", ["libero_goal/0", "libero_goal/7", "libero_10/3", "libero_10/9", "libero_90/39"])
def test_goals_about_joints_have_liberos_thresholds(task):
    survey = survey_of(task)
    for index, term in zip(survey.own_goals, survey.bundle.meta["goal"], strict=True):
        own = survey.goals[index].term
        assert own.get("lid", own) == term.get("lid", term)


def test_scattered_objects_project_into_their_own_pixels():
    survey = survey_of("libero_object/0")
    start = demonstrate(survey, np.random.default_rng(0))
    qpos = survey.scatter(start.states[0], start.fixtures, 1.0, np.random.default_rng(1))
    before, after = survey.read(np.stack([start.states[0], qpos]), start.fixtures).positions[:, survey.loose]
    assert (np.linalg.norm(after - before, axis=1) > 0.01).sum() >= 3
    assert after[:, 2] == pytest.approx(before[:, 2])

    mask = Camera("agentview", 256, 256).segmentation(survey.bundle, survey._view(qpos, start.fixtures))
    projected = np.c_[after, np.ones(len(after))] @ survey.projection.T
    points = 256 * projected[:, :2] / projected[:, 2:]
    is_shown = survey.visible(qpos, start.fixtures)[survey.loose]
    assert is_shown.sum() >= 4
    for index, point in zip(np.compress(is_shown, survey.loose), points[is_shown], strict=True):
        rows, columns = np.nonzero(mask == 1 + instances(survey.bundle).index(survey.landmarks[index].owner))
        assert np.hypot(columns - point[0], rows - point[1]).min() < 6


def test_plays_invent_goals_but_none_that_is_barred():
    survey = survey_of("libero_object/0")
    described = [survey.describe(goal) for goal in survey.goals]
    barred = {each for each in described if each != ("milk", "basket_contain_region")}
    rng = np.random.default_rng(0)
    plays = [play(survey, rng, barred) for _ in range(10)]
    played = {described[goal] for each in plays if not each.zone_shift.any() for goal in each.goals}
    assert played == {("alphabet_soup", "basket_contain_region"), ("milk", "basket_contain_region")}


def test_errands_end_at_their_own_spots_and_leave_the_zones_where_they_were(monkeypatch):
    monkeypatch.setattr("vla_rl.sim.play._KINDS", {"errand": 1.0})
    survey = survey_of("libero_goal/5")
    (own,) = survey.own_goals
    first = demonstrate(survey, np.random.default_rng(0))
    zone = survey.read(first.states[:1], first.fixtures).positions[0, survey.goals[own].place]
    rng = np.random.default_rng(0)
    moved = set()
    for errand in [play(survey, rng, {survey.describe(survey.goals[own])}) for _ in range(16)]:
        subject, place, _ = survey.goals[errand.goals[0]]
        shifted = survey.read(errand.states[-1:], errand.fixtures, errand.zone_shift)
        usual = survey.read(errand.states[-1:], errand.fixtures)
        spot = shifted.positions[0, place, :2]
        assert spot - usual.positions[0, place, :2] == pytest.approx(errand.zone_shift)
        assert subject != survey.goals[own].subject or np.linalg.norm(spot - zone[:2]) > 0.1
        if shifted.values[0, errand.goals[0]] == 1:
            assert np.abs(shifted.positions[0, subject, :2] - spot).max() < 0.05
            moved.add(subject)
    assert len(moved) >= 3
    assert survey.read(first.states[-1:], first.fixtures).values[0, own] == 1
