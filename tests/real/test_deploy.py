"""Deployments as a user runs them, against rclpy nodes."""

import json
import os
import select
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch

from vla_rl import UserError
from vla_rl.algorithms import PPO
from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
from vla_rl.data import read_episodes
from vla_rl.deploy import deploy
from vla_rl.policies import Mini
from vla_rl.real import Actions, load_profile
from vla_rl.rewards import PairReward


def result(out):
    return json.loads((out / "result.json").read_text())


def small_policy(rig):
    torch.manual_seed(0)
    own = {"state_size": 3, "action_spec": Actions(load_profile(str(rig.file))).spec, "_text_vectors": torch.ones(1, 4)}
    return Mini(["go"], cameras=["wrist"], image_size=16, head="gaussian", horizon=4, width=32, **own)


class Terminal:
    def __init__(self, words):
        self._ours, theirs = os.openpty()
        command = ["setsid", "--ctty", Path(sys.executable).with_name("vla-rl"), *words]
        self.process, self._shown = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), ""

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def expect(self, words):
        while words not in " ".join(self._shown.split()):
            assert select.select([self._ours], [], [], 120)[0], self._shown
            self._shown += os.read(self._ours, 4096).decode(errors="ignore")
        return self._shown


@pytest.fixture
def terminal(ros_python):
    opened = []
    yield lambda *words: (opened.append(Terminal(words)), opened[-1])[1]
    for each in opened:
        each.process.kill()
        each.process.wait()


@pytest.fixture
def background():
    """Calls a function in a daemon thread, so that a deployment left waiting by a failed test ends with the tests."""

    def submit(function, *args, **settings):
        future = Future()

        def run():
            try:
                future.set_result(function(*args, **settings))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return submit


def test_record_clone_deploy_and_improve_on_the_simulated_arm(ros_python, tmp_path):
    def rehearse(name, *words):
        command = [Path(__file__).parents[2] / "scripts" / "rehearse", *words, f"out={tmp_path / name}"]
        subprocess.run(command, env=os.environ | {"ROS_PYTHON": str(ros_python)}, check=True, timeout=300)
        return result(tmp_path / name)

    assert rehearse("demos", "policy=operator", "instruction=soup", "guidance=1", "episodes=2")["successes"] == 2
    _, demonstration = read_episodes(tmp_path / "demos")
    assert demonstration.column("action")[:3, :3].any(), "the speed limit took the scene's reset for motion"
    assert demonstration.cameras == ("agentview", "wrist") and demonstration.column("human").mean() > 0.9
    assert main(["sft", f"data={tmp_path / 'demos'}", "steps=20", "policy.width=32", f"out={tmp_path / 'cloned'}"]) == 0
    words = [f"policy={tmp_path / 'cloned'}", "algorithm=ppo", "algorithm.episodes=2", "algorithm.critic_warmup=0"]
    words += ["algorithm.imitation=1", f"demos={tmp_path / 'demos'}", "max_steps=16", "episodes=2"]
    assert rehearse("rl", *words)["updates"] == 1
    before, after = (load_policy(tmp_path / name).rl_parameters() for name in ("cloned", "rl"))
    assert any(not torch.equal(old, new) for old, new in zip(before, after, strict=True))


def test_a_dry_run_moves_nothing_even_when_armed(new_rig):
    rig = new_rig(arm=False)
    rig.wait(lambda: rig.last("armed") or (rig.tell(arm=True), time.sleep(0.3))[1])
    assert rig.deploy(options={"dry_run": True}).wait(60) == 0
    (checks,) = result(rig.out)["checks"]
    assert checks["state"] == pytest.approx([0.3, 0, 0.3, np.pi, 0, 0])
    assert set(checks["topics"]) == {f"{rig.prefix}/{name}" for name in ("joints", "pose", "camera")}
    assert rig.armed and not rig.logged("command") and not rig.logged("grip")


def test_the_recording_holds_what_was_sent_and_who_sent_it(new_rig):
    rig = new_rig("trajectory", edit=lambda values: values.update(home=[0.33, 0, 0.3]))
    policy = rig.deploy(options={"episodes": 1, "max_steps": 40})
    rig.begin(start=False)
    assert rig.x == pytest.approx(0.33, abs=0.003)  # it went home first
    rig.hold("guide", axes=[0.0, 0.0, 1.0, 0.0, 0.0, 0.0])  # and the operator picks another start
    rig.wait(lambda: rig.last("position")[2] > 0.32)
    rig.hold()
    rig.begin()
    rig.moves()
    rig.hold("guide", axes=[0.0, -0.5, 0.0, 0.0, 0.0, 0.0])
    time.sleep(0.3)
    rig.hold()
    assert policy.wait(60) == 0
    (episode,) = read_episodes(rig.out)
    human, actions, state = (episode.column(name) for name in ("human", "action", "state"))
    human = human.ravel().astype(bool)
    assert state[0, 2] > 0.32
    assert np.allclose(actions[human], [0, -0.5, 0, 1], atol=1e-4) and human.any()
    assert np.allclose(actions[~human], [1, 0, 0, 1], atol=1e-4)
    received = np.array([target for _, target in rig.logged("command")])
    offsets = np.cumsum(0.004 * actions[:, :3], 0)  # from the target before the episode's first
    assert any(np.abs((first + offsets)[:, None] - received).max(2).min(1).max() < 1e-6 for first in received)
    assert episode.frames("wrist", [0])[0].mean((0, 1)) == pytest.approx([221, 101, 21], abs=4)
    assert [order for _, order in rig.logged("grip")] == [1]


@pytest.mark.parametrize("delay", [0.1, 0.5])
def test_a_chunk_is_computed_during_the_last_and_joins_it_where_the_arm_is(new_rig, delay):
    rig = new_rig()
    policy = rig.deploy(delay=delay, ramp=0.1, options={"episodes": 1, "max_steps": 24})
    rig.begin()
    assert policy.wait(60) == 0
    (episode,) = read_episodes(rig.out)
    places = np.round(episode.column("action")[:, 2] * 10)  # each action's place in its chunk
    assert places[:8].tolist() == list(range(8)) and places[8:].min() >= 2
    assert np.diff([target[0] for _, target in rig.logged("command")]).max() < 0.0081  # no lost time is made up
    assert delay < 0.4 or result(rig.out)["takes"][0]["late_ticks"] > 8


def test_two_arms_feed_one_learner_that_they_never_wait_for(new_rig, background):
    rigs = [new_rig("trajectory") for _ in range(2)]
    played = []

    class SlowPPO(PPO):
        def update(self, *args):
            rigs[0].wait(lambda: len(played) == 4)  # they could not, if they waited for this update
            return super().update(*args)

    policy, algorithm = small_policy(rigs[0]), SlowPPO(episodes=2, critic_warmup=0)
    running = background(deploy, policy, [rig.file for rig in rigs], rigs[0].out, episodes=4, algorithm=algorithm)
    for episode in (1, 2):
        for rig in rigs:
            rig.begin(episode)
            time.sleep(0.3)
        for rig in rigs:
            rig.press("success")
            played.append(rig)
    done = running.result(60)
    assert (done["updates"], done["learned_from"], done["successes"]) == (2, 4, 4)
    assert sorted(int(episode.column("arm").ravel()[0]) for episode in read_episodes(rigs[0].out)) == [0, 0, 1, 1]
    gaps = [json.loads(line)["ratio_gap"] for line in (rigs[0].out / "metrics.jsonl").read_text().splitlines()]
    assert gaps[0] < 1e-4 < gaps[1]  # the second batch was drawn by older weights, and was scored anew


def test_a_users_own_module_learns_and_the_run_is_resumed(new_rig, background, own_policy):
    rig = new_rig("trajectory")
    spec = Actions(load_profile(str(rig.file))).spec

    def run(first, last, **settings):
        policy = own_policy(spec, state_size=3)
        settings |= {"instruction": "go", "episodes": last, "algorithm": PPO(episodes=2, critic_warmup=0)}
        running = background(deploy, policy, rig.file, rig.out, **settings)
        for episode in range(first, last + 1):
            rig.begin(episode)
            time.sleep(0.3)
            rig.press("success" if episode % 2 else "failure")
        return running.result(60)

    assert run(1, 2)["updates"] == 1
    with pytest.raises(UserError, match="add resume=true"):
        deploy(None, rig.file, rig.out, instruction="go")
    done = run(3, 4, resume=True)
    assert (done["episodes"], done["updates"], done["learned_from"], done["finished"]) == (4, 2, 4, True)
    assert [episode.success for episode in read_episodes(rig.out)] == [True, False, True, False]


def test_a_progress_model_ends_the_episode(new_rig, background):
    class DoneAtTheThirdFrame:
        name, max_frames = "third", 8

        def progress(self, clip, instruction):
            return np.minimum(np.arange(len(clip)) / 2, 1)

        def success(self, clip, instruction, progress=None):
            return float(len(clip) >= 3)

    rig = new_rig("trajectory")
    running = background(
        deploy, small_policy(rig), rig.file, rig.out, episodes=1, reward=PairReward(model=DoneAtTheThirdFrame())
    )
    rig.begin()
    (take,) = running.result(60)["takes"]
    assert take["success"] and 4 < take["steps"] < 40


def test_a_person_arms_drives_and_judges_from_two_terminals(terminal, tmp_path):
    arm = terminal("rehearse")
    arm.expect("Ctrl-C ends it")
    run = terminal(
        "deploy", "robot=simulated", "policy=operator", "instruction=go", "episodes=1", f"out={tmp_path}/run"
    )
    run.expect("Arm it at the guard")
    arm.type("\n")
    time.sleep(0.3)
    arm.type("arm\n")
    run.expect("press start")
    time.sleep(0.5)
    for key in "\n" + "F" * 20 + "y":
        run.type(key)
        time.sleep(0.06)
    assert run.process.wait(60) == 0
    assert arm.expect("Stopped: the deployment ended").count("Armed") == 1
    (episode,) = read_episodes(tmp_path / "run")
    assert episode.success and episode.column("human").all()
    assert episode.column("action")[:, 2].min() == pytest.approx(-0.4, abs=1e-3)
    assert np.diff(episode.column("state")[[0, -1], 2]) < -0.02


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"edit": lambda values: values["cameras"].update(wrist=values["cameras"]["wrist"] + "s")}, "Did you mean"),
        ({"stored": True}, "QoS"),
        ({"edit": lambda values: values.update(joints=["a", "elbow"])}, "no joint elbow. It has: a, b, c"),
        ({"skew": -3}, "s behind this clock"),
        ({"skew": 3}, "s ahead of this clock"),
        ({"edit": lambda values: values.update(frame="world")}, "in the frame 'base'"),
        ({"edit": lambda values: values["actions"].update(rate_hz=100)}, "and the policy acts at 100"),
        ({"edit": lambda values: values["limits"]["workspace"].update(z=[0.5, 1])}, "outside its limits"),
    ],
)
def test_bad_wiring_is_named_before_any_motion(new_rig, capsys, settings, named):
    rig = new_rig(**settings)
    rig.wait(lambda: rig.last("status"))
    assert main(["deploy", f"robot={rig.file}", "policy=operator", "instruction=go", f"out={rig.out}"]) == 2
    assert named in capsys.readouterr().err
    assert not rig.logged("command") and not rig.out.exists()


def test_a_guard_with_older_limits_is_refused(new_rig, capsys):
    rig = new_rig()
    rig.file.write_text(rig.file.read_text().replace("speed: 0.2", "speed: 0.1"))
    assert main(["deploy", f"robot={rig.file}", "policy=operator", "instruction=go", f"out={rig.out}"]) == 2
    assert "Pack it again" in capsys.readouterr().err
