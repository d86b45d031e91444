"""Off-policy RL and distillation. Mostly, a point must reach a goal, which the policy misses by its bias."""

import json
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

from vla_rl import UserError, checkpoint
from vla_rl._edit_space import EditSpace
from vla_rl._output.report import Report
from vla_rl.algorithms import CQN, GRPO, Distill, MoDem, OffPolicy
from vla_rl.algorithms._off_policy.replay import Rows, return_range, returns_over
from vla_rl.cli import main
from vla_rl.evaluate import evaluate
from vla_rl.rewards import MilestoneReward, SuccessReward
from vla_rl.sim.env import LiberoEnv
from vla_rl.sim.gym import GymEnv
from vla_rl.train import train
from vla_rl.train._restarts import add_points
from vla_rl.types import LIBERO_ACTIONS, Sample, ScoredEpisode

SHORT = ["env.max_steps=24", "env.num_envs=2", "episodes=1", "validation_episodes=1", "reward=stage"]
QUICK = ["algorithm=off_policy", "algorithm.episodes=2", "algorithm.warmup=2"]


class Reach(gymnasium.Env):
    """The observation is the way to the goal, which counts only in the last step."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.way = self.np_random.uniform(-0.4, 0.4, 2).astype(np.float32)
        self.steps = 0
        return self.way.copy(), {}

    def step(self, action):
        self.way -= action
        self.steps += 1
        success = bool(self.steps == 2 and np.linalg.norm(self.way) < 0.15)
        return self.way.copy(), 0.0, success, False, {"success": success}


gymnasium.register("BiasedReach-v0", Reach, max_episode_steps=2)
make_reach = partial(GymEnv, num_envs=16, tasks="BiasedReach-v0", instruction="reach")


class Biased(nn.Module):
    """It is deterministic, and has neither `score` nor `features`."""

    cameras, horizon = (), 1

    def __init__(self, bias=0.2):
        super().__init__()
        self.action_spec = make_reach(num_envs=1).action_spec
        self.bias = nn.Parameter(torch.tensor([bias, 0.0]))

    @torch.no_grad()
    def sample(self, obs, greedy):
        return Sample((obs.state + self.bias.numpy())[:, None])

    def imitation_loss(self, obs, actions):
        return (torch.tensor(obs.state)[:, None] + self.bias - torch.tensor(actions)).square()


def learn(out, algorithm, policy=None, reward=None, **settings):
    settings = {"episodes": 40, "validation_episodes": 16, "validate_every": 2} | settings
    return train(policy or Biased(), make_reach, out, algorithm=algorithm, reward=reward or SuccessReward(), **settings)


def stored(out):
    return dict(checkpoint.read(out / "latest" / checkpoint.FILE)[1])


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    out = tmp_path_factory.mktemp("learned")
    return out, learn(out, OffPolicy(episodes=16, updates=2), max_episodes=120)


def test_it_learns_from_success_alone_within_its_budget(learned):
    out, result = learned
    assert result["before"]["rate"] == 0 and result["after"]["rate"] >= 0.9
    assert (result["training_episodes"], result["training_steps"]) == (120, 240)
    assert checkpoint.load_policy(out, policy_class=Biased).base.bias.tolist() == pytest.approx([0.2, 0])
    assert metrics(out)[0]["validation_success_high"] == pytest.approx(0.1936, abs=1e-4)  # Wilson's, for 0 of 16


@pytest.mark.parametrize(("bias", "narrowest", "widest"), [(5, 2, 2), (0, 0.5, 1.5)])
def test_the_noise_narrows_only_as_episodes_succeed(tmp_path, bias, narrowest, widest):
    algorithm = OffPolicy(episodes=64, updates=0.1, temperature=2, narrow_to=0.25)
    learn(tmp_path, algorithm, Biased(bias), iterations=2)
    assert narrowest <= algorithm.actor.temperature <= widest


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def algorithm():
        return OffPolicy(episodes=16, updates=0.5)

    learn(tmp_path / "whole", algorithm(), iterations=4)
    learn(tmp_path / "broken", algorithm(), iterations=2)
    learn(tmp_path / "broken", algorithm(), iterations=4, resume=True)
    assert "critic_loss" in metrics(tmp_path / "broken")[2]
    torch.testing.assert_close(stored(tmp_path / "broken"), stored(tmp_path / "whole"), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [CQN, MoDem])
def test_other_editors_learn_resume_and_load(kind, tmp_path):
    learn(tmp_path / "whole", kind(episodes=16, updates=0.5), iterations=3)
    for iterations in (2, 3):
        learn(tmp_path / "broken", kind(episodes=16, updates=0.5), iterations=iterations, resume=True)
    torch.testing.assert_close(stored(tmp_path / "broken"), stored(tmp_path / "whole"), rtol=0, atol=0)

    result = learn(tmp_path / "long", kind(episodes=32, updates=1), iterations=6)
    assert result["before"]["rate"] == 0 and result["after"]["rate"] >= 0.7
    loaded = checkpoint.load_policy(tmp_path / "long", policy_class=Biased)
    assert evaluate(loaded, make_reach, tmp_path / "again", episodes=40)["rate"] == result["after"]["rate"]
    with pytest.raises(UserError, match="another algorithm"):
        learn(tmp_path / "other", OffPolicy(), loaded, iterations=1)


def test_a_sequence_edits_each_stretch_of_a_chunk():
    space = EditSpace(LIBERO_ACTIONS, parts=2)
    edited = space.apply(np.zeros((1, 4, 7), np.float32), np.array([[1, 0, 0, 0, 0, 0, 0, -1]]))
    assert edited[0, :, 0].tolist() == [0.5, 0.5, 0, 0] and edited[0, :, 6].tolist() == [0, 0, -0.5, -0.5]


@pytest.mark.parametrize(
    ("words", "metric"),
    [
        (["algorithm=cqn_as", "reward=stage"], "critic_loss"),
        (["algorithm=v_ptr", "algorithm.videos={demos}", "algorithm.video_steps=5", "reward=stage"], "critic_loss"),
        (["algorithm=varl", "algorithm.scripted_accuracy=0.8"], "edit_size"),  # with no reward yet
        (["algorithm=off_policy", "reward=pebble", "reward.labels=3"], "critic_loss"),
    ],
)
def test_the_fields_methods_resume_exactly_in_libero(words, metric, cloned, demos, tmp_path):
    words = [f"policy={cloned}", *SHORT[:-1], *QUICK[1:], *(word.format(demos=demos) for word in words)]
    for out, iterations in (("whole", 3), ("broken", 2), ("broken", 3)):
        assert main(["train", *words, f"iterations={iterations}", "resume=true", f"out={tmp_path / out}"]) == 0
    assert metrics(tmp_path / "whole")[-1][metric] > 0
    torch.testing.assert_close(stored(tmp_path / "broken"), stored(tmp_path / "whole"), rtol=0, atol=0)


def test_the_replay_of_a_run_with_hints_serves_a_run_without(cloned, demos, tmp_path):
    words = ["train", f"policy={cloned}", *SHORT[:-1], *QUICK[1:], "reward=stage", "iterations=1"]
    hinted = ["algorithm=v_ptr", f"algorithm.videos={demos}", "algorithm.video_steps=0"]
    assert main([*words, *hinted, f"out={tmp_path / 'first'}"]) == 0
    plain = ["algorithm=off_policy", f"algorithm.replay={tmp_path / 'first'}"]
    assert main([*words, *plain, f"out={tmp_path / 'next'}"]) == 0
    assert metrics(tmp_path / "next")[-1]["replay"] == 2 * metrics(tmp_path / "first")[-1]["replay"]


def test_a_reward_that_learns_takes_demonstrations_and_no_other_runs_replay(cloned, demos, tmp_path, refusal):
    words = ["train", f"policy={cloned}", *SHORT[:-1], *QUICK, "reward=pebble", "iterations=2"]
    assert main([*words, f"demos={demos}", f"out={tmp_path / 'first'}"]) == 0
    assert metrics(tmp_path / "first")[-1]["critic_loss"] > 0
    message = refusal(*words, f"algorithm.replay={tmp_path / 'first'}", f"out={tmp_path / 'next'}")
    assert "Leave out algorithm.replay" in message


def test_an_earlier_runs_replay_is_taken_in_and_bounded(learned, tmp_path):
    for size, expected in ((1000, 242), (100, 100)):
        algorithm = OffPolicy(episodes=1, replay=[learned[0]], replay_size=size, updates=0.01)
        learn(tmp_path / str(size), algorithm, iterations=1)
        assert metrics(tmp_path / str(size))[1]["replay"] == expected


@pytest.mark.parametrize(
    ("policy", "settings", "reward", "message"),
    [
        (0.3, {}, 1, "has policy="),
        (0.2, {"edit_limits": [0.1, 0.1]}, 1, r"has edit_limits=\[0.5, 0.5\], and this run has \[0.1, 0.1\]"),
        (0.2, {}, 2, r"has reward=SuccessReward\(scale=1\)"),
        (0.2, {"edit_limits": [1]}, 1, "one number for each"),
    ],
)
def test_a_replay_from_elsewhere_is_refused_with_the_difference(learned, tmp_path, policy, settings, reward, message):
    with pytest.raises(UserError, match=message):
        learn(tmp_path, OffPolicy(replay=[learned[0]], **settings), Biased(policy), SuccessReward(scale=reward))


def test_a_replay_that_would_not_fit_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("vla_rl.algorithms._off_policy.algorithm.free_memory", lambda: 10**6)
    with pytest.raises(UserError, match=r"Lower algorithm\.replay_size"):
        learn(tmp_path, OffPolicy())
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_diverged_critic_ends_the_run_with_its_best_policy(tmp_path):
    result = learn(tmp_path, OffPolicy(episodes=16, critic_learning_rate=100), Biased(0.05), iterations=5)
    assert "diverged" in result["warning"] and result["best_iteration"] == 0
    assert result["before"]["rate"] == result["after"]["rate"] == 1


def test_a_teacher_is_distilled_into_the_policys_own_weights(learned, tmp_path):
    teacher = checkpoint.load_policy(learned[0], policy_class=Biased)
    with pytest.raises(UserError, match="algorithm=distill"):
        checkpoint.export_policy(teacher, tmp_path / "exported")
    result = learn(tmp_path, Distill(teacher=teacher, learning_rate=0.02, steps=40), iterations=2)
    assert result["before"]["rate"] == 0 and result["after"]["rate"] >= 0.9
    assert type(checkpoint.load_policy(tmp_path, policy_class=Biased)) is Biased


def test_the_report_shows_success_against_episodes_and_steps(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        Report, "curves", lambda report, rows, panels, x: drawn.append((x, *next(iter(panels.values()))))
    )
    learn(tmp_path, OffPolicy(), iterations=1)
    assert {(x, "validation_success", "sampled_success") for x in ("episodes", "env_steps")} <= set(drawn)


def test_a_budget_of_episodes_bounds_grpo_by_whole_groups(cloned, tmp_path, refusal):
    words = ["train", f"policy={cloned}", *SHORT, "algorithm.groups=2", "algorithm.group_size=2"]
    assert main([*words, "max_episodes=7", f"out={tmp_path / 'run'}"]) == 0
    assert json.loads((tmp_path / "run/result.json").read_text())["training_episodes"] == 6
    assert "less than one group" in refusal(*words, "max_episodes=1", f"out={tmp_path / 'none'}")


def test_demonstrations_enter_the_replay_and_the_result_is_an_ordinary_checkpoint(cloned, demos, tmp_path, refusal):
    words = ["train", f"policy={cloned}", *SHORT, *QUICK, f"demos={demos}", "iterations=1", "algorithm.updates=0.2"]
    assert main([*words, f"out={tmp_path / 'rl'}"]) == 0
    replay = checkpoint.algorithm_state(tmp_path / "rl/latest" / checkpoint.FILE)["replay"]
    assert (replay["remaining"] == 1).sum() == 4 + 2
    assert replay["guided"][:-6].float().mean() > 0.6 and not replay["guided"][-6:].any()
    assert main(["eval", f"policy={tmp_path / 'rl'}", *SHORT[:3], f"out={tmp_path / 'eval'}"]) == 0
    assert main(["inspect", f"policy={tmp_path / 'rl'}"]) == 0

    moved = "env.shift={basket_1:[0.1,0]}"
    assert "Record demonstrations in this scene" in refusal(*words, moved, f"out={tmp_path / 'a'}")
    again = ["train", f"policy={cloned}", *SHORT, *QUICK, f"algorithm.replay=[{tmp_path / 'rl'}]", moved]
    assert "has shift=" in refusal(*again, f"out={tmp_path / 'b'}")
    assert "algorithm=off_policy" in refusal("train", f"policy={tmp_path / 'rl'}", f"out={tmp_path / 'c'}")


def test_a_teacher_may_read_the_true_state_and_its_student_never_does(cloned, tmp_path, refusal):
    words = ["train", f"policy={cloned}", *SHORT, "iterations=1"]
    assert main([*words, *QUICK, "algorithm.privileged=true", f"out={tmp_path / 'teacher'}"]) == 0
    assert "simulator" in refusal("serve", f"policy={tmp_path / 'teacher'}", "port=0")
    distil = ["algorithm=distill", f"algorithm.teacher={tmp_path / 'teacher'}", "algorithm.episodes=2"]
    assert main([*words, *distil, "algorithm.steps=2", "algorithm.batch_size=4", f"out={tmp_path / 'student'}"]) == 0
    student, start = (checkpoint.load_policy(path) for path in (tmp_path / "student/latest", cloned))
    assert type(student) is type(start) and checkpoint.fingerprint(student) != checkpoint.fingerprint(start)


def test_groups_restart_from_earlier_episodes_and_resume_exactly(cloned, tmp_path, monkeypatch):
    restored, reset = [], LiberoEnv.reset

    def spy(env, *, seed=None, options=None):
        restored.extend(snapshot["elapsed"] for snapshot in (options or {}).get("snapshot", ()))
        return reset(env, seed=seed, options=options)

    def run(out, iterations):
        make_env = partial(LiberoEnv, 2, ["libero_object/0"], image_size=32, max_steps=24)
        parts = {"algorithm": GRPO(groups=1, group_size=2, stage_credit=True), "reward": MilestoneReward()}
        budget = {"iterations": iterations, "episodes": 1, "validation_episodes": 1, "patience": None}
        train(checkpoint.load_policy(cloned), make_env, tmp_path / out, **parts, **budget, restarts=0.9, resume=True)

    monkeypatch.setattr(LiberoEnv, "reset", spy)
    run("whole", 3)
    assert restored and set(restored) <= {8, 16}
    run("broken", 1)
    run("broken", 3)
    torch.testing.assert_close(stored(tmp_path / "broken"), stored(tmp_path / "whole"), rtol=0, atol=0)


def test_a_failure_restarts_where_the_reward_last_paid(make_episode):
    episode = make_episode(False, [0] * 6, snapshots=[{"elapsed": 8 * moment} for moment in range(6)])
    points = []
    for rewards in ([0.1, 0.2, 0, 0, 0], [0] * 5, [0, 0, 0, 0.1, 0]):  # the last comes too late
        add_points(points, ScoredEpisode(episode, np.array(rewards)), 40, np.random.default_rng(0))
    assert [point["snapshot"]["elapsed"] for point in points] == [16]


def test_a_success_gives_all_of_its_early_moments_unless_it_was_a_restart(make_episode):
    episode = make_episode(True, [0] * 6, snapshots=[{"elapsed": 8 * moment} for moment in range(6)])
    restarted = replace(episode, spec=replace(episode.spec, snapshot=episode.snapshots[1]))
    points = []
    for played in (episode, restarted):
        add_points(points, ScoredEpisode(played, np.array([0, 0, 0, 0, 1])), 40, np.random.default_rng(0))
    assert sorted(point["snapshot"]["elapsed"] for point in points) == [8, 16, 24]


def test_returns_never_reach_into_the_next_episode():
    def episode(rewards):
        empty, flags = np.zeros((len(rewards), 1)), np.zeros(len(rewards), bool)
        return Rows.of_episode(empty, empty, np.array(rewards), flags, flags)

    rows = episode([0, 1, 4]) + episode([8, -2])
    returns = returns_over(rows, 2, 0.5)
    assert returns.rewards.tolist() == [0.5, 3, 4, 7, -2]
    assert returns.discounts.tolist() == [0.25, 0, 0, 0, 0] and returns.successors[0] == 2
    assert return_range(rows, 0.5) == (-2, 7)


@given(arrays(np.float32, (3, 7), elements=st.floats(-0.4375, 0.4375, width=32)), st.integers(0, 2**31))
def test_an_edit_is_read_back_from_the_chunk_that_it_made(chunk, seed):
    space = EditSpace(LIBERO_ACTIONS)
    edit = np.random.default_rng(seed).uniform(-1, 1, 4)
    edited = space.apply(chunk, edit)
    assert np.abs(edited - chunk).max() <= 0.5 + 1e-6 and (edited[:, 3:6] == chunk[:, 3:6]).all()
    np.testing.assert_allclose(space.between(chunk, edited), edit, atol=1e-5)


@pytest.mark.parametrize(("space", "expected"), [("joint_delta", 0.2), ("joint_position", 7)])
def test_changes_are_cut_at_one_and_targets_are_not(space, expected):
    edits = EditSpace(replace(LIBERO_ACTIONS, space=space, scale=(0.5,) * 7)).between(
        np.full((2, 7), 0.9), np.full((2, 7), 1.6)
    )
    assert edits == pytest.approx(np.full(7, expected))
