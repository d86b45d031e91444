import json

import numpy as np
import pytest

from vla_rl import UserError

CAMERAS = ("agentview", "wrist")
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (3, 8, 7))


def test_a_restored_row_repeats_the_original_bit_for_bit(make_env):
    settings = {"cameras": CAMERAS, "image_size": 32, "perturb": ["camera", "noise", "arm"], "max_steps": 20}
    tasks = ["libero_object/0", "libero_spatial/4"]
    original = make_env(tasks, 2, **settings)
    original.reset(seed=3, options={"start": [4, 5], "draw": [0, 2]})
    seen = original.step(np.tile(ACTIONS[0], (2, 1, 1)))[0]
    snapshots = json.loads(json.dumps(original.unwrapped.snapshot()))

    other = make_env(tasks[::-1], 2, **settings)
    restored = other.reset(options={"snapshot": snapshots[::-1]})[0]
    np.testing.assert_equal({name: values[::-1] for name, values in restored.items()}, seen)
    for chunk in ACTIONS[1:]:
        (obs, *_, info), (again, _, _, truncated, same) = (
            env.step(np.tile(chunk, (2, 1, 1))) for env in (original, other)
        )
        np.testing.assert_equal({name: values[::-1] for name, values in again.items()}, obs)
        for key in ("sim_state", "progress", "cost", "steps"):
            np.testing.assert_equal(list(same[key])[::-1], list(info[key]))
    assert truncated.all() and same["steps"].tolist() == [4, 4]


def test_a_sim_state_gives_what_libero_gives(make_env):
    ours, official = (make_env("libero_spatial/4", engine=engine) for engine in ("cpu", "official"))
    ours.reset(seed=0)
    state = ours.step(ACTIONS[:1])[-1]["sim_state"][0]
    ends = []
    for env in (ours, official):
        info = env.reset(seed=7, options={"sim_state": [state], "draw": [1]})[1]
        np.testing.assert_array_equal(info["sim_state"][0], state)
        ends.append(env.step(ACTIONS[1:2])[-1]["sim_state"][0])
    np.testing.assert_allclose(*ends, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "libero_goal/0"}, "libero_goal/0, which this environment lacks"),
        ({"tier": "current"}, "has tier=current"),
        ({"shift": {"basket_1": [0.1, 0]}}, "has shift="),
        ({"perturb": ["camera"]}, "has perturb="),
        ({"format": 2}, "Upgrade"),
        ({"physics": {"time": 0, "qpos": [0]}}, "qpos does not fit"),
        ({"start": [7]}, "start"),
        ({"start": [1, 50, 0, 0]}, "start"),
        ({"elapsed": "soon"}, "elapsed"),
    ],
)
def test_a_snapshot_from_elsewhere_is_refused_and_changes_nothing(make_env, change, message):
    env = make_env()
    env.reset(seed=0)
    (snapshot,) = env.unwrapped.snapshot()
    with pytest.raises(UserError, match=message):
        env.reset(options={"snapshot": [snapshot | change]})
    np.testing.assert_equal(env.unwrapped.snapshot(), [snapshot])


@pytest.mark.parametrize(("state", "message"), [(np.zeros(9), "110 numbers"), (np.full(110, np.nan), "NaN")])
def test_a_bad_state_is_refused(make_env, state, message):
    with pytest.raises(UserError, match=message):
        make_env().reset(options={"sim_state": [state]})
