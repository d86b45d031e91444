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
    for index, point in zip(survey.loose, 256 * projected[:, :2] / projected[:, 2:], strict=True):
        rows, columns = np.nonzero(mask == 1 + instances(survey.bundle).index(survey.landmarks[index].owner))
        assert np.hypot(columns - point[0], rows - point[1]).min() < 6


def test_plays_invent_goals_but_none_that_is_barred():
    survey = survey_of("libero_object/0")
    described = [survey.describe(goal) for goal in survey.goals]
    barred = {each for each in described if each != ("milk", "basket_contain_region")}
    rng = np.random.default_rng(0)
    played = {described[goal] for _ in range(8) for goal in play(survey, rng, barred).goals}
    assert played == {("alphabet_soup", "basket_contain_region"), ("milk", "basket_contain_region")}
