import numpy as np
import pytest

from vla_rl import UserError
from vla_rl._settings.envs import PERTURBATIONS
from vla_rl.sim._scenes.starts import reword
from vla_rl.sim.tasks import resolve_tasks

SUITES = ["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"]


def positions(env, **options):
    state = env.reset(options=options or {"start": 0})[1]["sim_state"][0]
    objects = env._bundles[0].meta["objects"]
    return {name: state[1 + spec["qpos"] :][:2] for name, spec in objects.items() if spec["qpos"] is not None}


@pytest.mark.parametrize(
    ("task", "shift", "moved"),
    [
        ("libero_object/0", [0.0, 0.05], {"alphabet_soup_1"}),
        ("libero_object/0", {"milk_1": [0.0, 0.05]}, {"milk_1"}),
        (
            "libero_spatial/5",
            {"glazed_rim_porcelain_ramekin_1": [0.0, 0.05]},
            {"glazed_rim_porcelain_ramekin_1", "akita_black_bowl_1"},
        ),
    ],
)
def test_a_shift_moves_its_objects_and_what_stands_on_them(make_env, task, shift, moved):
    usual, shifted = positions(make_env(task)), positions(make_env(task, shift=shift))
    for name in usual:
        np.testing.assert_allclose(shifted[name] - usual[name], [0, 0.05 * (name in moved)], atol=1e-3)


@pytest.mark.parametrize(
    ("task", "shift", "message"),
    [
        ("libero_object/0", [5, 0], "from -0.3 to 0.3"),
        ("libero_object/0", [0.1], r"\[x, y\]"),
        ("libero_object/0", 0.1, r"\[x, y\]"),
        ("libero_object/0", {"alphabet_sop_1": [0, 0]}, "Did you mean alphabet_soup_1"),
        ("libero_object/0", [0.2, 0.04], "into milk_1"),
        ("libero_goal/0", [0, 0.05], "moves no object"),
    ],
)
def test_bad_shifts(make_env, task, shift, message):
    with pytest.raises(UserError, match=message):
        make_env(task, shift=shift)


@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_each_perturbation_is_seeded_and_changes_only_its_own_part(make_env, kind):
    def parts(perturb, start=0):
        env = make_env("libero_spatial/0", 1, ["agentview"], image_size=64, perturb=perturb)
        obs, info = env.reset(options={"start": start})
        state = info["sim_state"][0].round(4)
        return {
            "pixels": obs["agentview"].tobytes(),
            "arm": state[1:8].tolist(),
            "objects": state[10:45].tolist(),
            "text": info["instruction"],
        }

    usual, perturbed = parts([]), parts([kind])
    expected = {"layout": {"pixels", "objects"}, "arm": {"pixels", "arm"}, "instruction": {"text"}}.get(
        kind, {"pixels"}
    )
    assert {part for part in usual if usual[part] != perturbed[part]} == expected
    assert parts([kind]) == perturbed


def test_rewording_keeps_every_noun():
    rng, replaceable = np.random.default_rng(0), {"pick", "up", "put", "place", "close", "turn", "push", "next", "to"}
    for task in resolve_tasks(SUITES):
        text = reword(task.instruction, rng)
        assert text != task.instruction
        assert set(task.instruction.split()) - replaceable <= set(text.rstrip("?").split())


def test_a_start_in_which_the_shift_would_throw_an_object_away_is_drawn_again_or_named(make_env, capsys):
    """In half of this task's placements, the shift puts the bowl into the stove."""
    shift = {"akita_black_bowl_1": [0, -0.1]}
    env = make_env(num_envs=16, tasks=["libero_spatial/2"], cameras=[], shift=shift)
    _, info = env.reset(options={"placement": range(16)})
    places = np.array([objects["akita_black_bowl_1"][:2] for objects in info["objects"]])
    assert np.abs(places - [-0.075, -0.1]).max() < 0.025
    assert "Warning" not in capsys.readouterr().err
    env.reset(seed=0, options={"start": range(16), "draw": range(16)})
    assert capsys.readouterr().err.count("the shift puts one object into another") == 1
