import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from vla_rl import checkpoint
from vla_rl.cli import main
from vla_rl.sim.env import LiberoEnv
from vla_rl.types import RESERVED_PLACEMENTS

SHORT = ["env.max_steps=24", "env.num_envs=4", "episodes=2", "validation_episodes=2", "validate_every=2"]
SETTINGS = {
    "grpo": ["algorithm=grpo", "algorithm.groups=2", "algorithm.group_size=3", "reward=stage"],
    "ppo": ["algorithm=ppo", "algorithm.episodes=6", "algorithm.critic_warmup=1", "reward=stage"],
}


def metrics(out):
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def launch(*words):
    command = [sys.executable, "-P", "-m", "vla_rl", "train", *words]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("algorithm", "stop"), [("grpo", signal.SIGINT), ("ppo", signal.SIGKILL)])
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(cloned, tmp_path, algorithm, stop):
    words = [f"policy={cloned}", "iterations=8", *SHORT, *SETTINGS[algorithm]]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with launch(*words, f"out={broken}") as process:
        next(line for line in process.stderr if line.startswith("Iteration 3/"))
        time.sleep(0.05)
        process.send_signal(stop)
        last_words = process.stderr.read()
    assert not (broken / "result.json").exists()
    if stop == signal.SIGINT:
        assert process.returncode == 130 and "resume=true" in last_words and "Traceback" not in last_words
    assert main(["train", "resume=true", f"out={broken}"]) == 0
    assert main(["train", *words, f"out={whole}"]) == 0

    assert metrics(broken) == metrics(whole) and metrics(whole)[-1]["updates"] > 0
    assert (broken / "result.json").read_text() == (whole / "result.json").read_text()
    for name in ("latest", "checkpoint"):
        resumed, unbroken = (dict(checkpoint.read(out / name / checkpoint.FILE)[1]) for out in (broken, whole))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_run_keeps_its_three_sets_of_starts_apart_and_reports(cloned, tmp_path, monkeypatch, refusal):
    used, reset = [], LiberoEnv.reset

    def spy(env, *, seed=None, options=None):
        if env.num_envs > 1 and "task" in options:
            kind = (
                "official"
                if "start" in options
                else "reserved"
                if min(options["placement"]) >= RESERVED_PLACEMENTS
                else "fresh"
            )
            used.extend([kind] * (used[-1:] != [kind]))
        return reset(env, seed=seed, options=options)

    monkeypatch.setattr(LiberoEnv, "reset", spy)
    words = [
        f"policy={cloned}",
        "iterations=2",
        "env.shift=[0,0.02]",
        "trackers=[tensorboard]",
        *SHORT,
        *SETTINGS["grpo"],
    ]
    assert main(["train", *words, f"out={tmp_path}"]) == 0
    assert used == ["official", "reserved", "fresh", "reserved", "official"]

    result, rows = json.loads((tmp_path / "result.json").read_text()), metrics(tmp_path)
    assert result["before"]["episodes"] == result["after"]["episodes"] == 2 and not result["protocol"]["libero_score"]
    assert result["best_iteration"] == max(rows[::2], key=lambda row: (row["validation_progress"], row["step"]))["step"]
    assert max(row["ratio_gap"] for row in rows[1:]) < 1e-4
    assert (tmp_path / "report.html").read_text().count("data:video/mp4") == 2
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("kl")
    assert [event.value for event in logged] == pytest.approx([row["kl"] for row in rows[1:]])

    assert "resume=true" in refusal("train", *words, f"out={tmp_path}")
    assert "seed=0" in refusal("train", "resume=true", "seed=1", f"out={tmp_path}")
    for setting, shift in (("official", None), ("trained", [0, 0.02])):
        out = tmp_path / setting
        assert (
            main(["eval", f"policy={tmp_path}", f"setting={setting}", "episodes=1", "env.max_steps=8", f"out={out}"])
            == 0
        )
        assert json.loads((out / "result.json").read_text())["protocol"]["shift"] == shift


@pytest.mark.parametrize(("head", "algorithm", "ratio"), [("token", "grpo", "token"), ("gaussian", "ppo", "action")])
def test_the_other_heads_clone_and_train_from_pixels(demos, tmp_path, head, algorithm, ratio):
    cloned, out = tmp_path / "cloned", tmp_path / "rl"
    assert main(["sft", f"data={demos}", "steps=100", "policy.width=64", f"policy.head={head}", f"out={cloned}"]) == 0
    assert metrics(cloned)[-1]["loss"] < 0.9 * metrics(cloned)[0]["loss"]
    words = [f"policy={cloned}", "iterations=2", f"algorithm.ratio={ratio}", *SHORT, *SETTINGS[algorithm]]
    assert main(["train", *words, f"out={out}"]) == 0
    assert metrics(out)[-1]["ratio_gap"] < 1e-3
    before, after = (checkpoint.load_policy(path).views[0].patches.weight for path in (cloned, out / "latest"))
    assert not before.equal(after)


def test_a_run_with_no_reward_variance_stops_with_the_reason(cloned, tmp_path, refusal):
    message = refusal("train", f"policy={cloned}", *SHORT, *SETTINGS["grpo"][:-1], f"out={tmp_path}")
    assert "No reward variance in 3 iterations" in message and "reward=stage" in message


def test_a_full_disk_leaves_a_checkpoint_that_resumes(cloned, tmp_path, monkeypatch, refusal):
    sync = os.fsync
    saves = []

    def filling(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".safetensors"):
            saves.append(descriptor)
            if len(saves) > 5:
                raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        message = refusal("train", f"policy={cloned}", "iterations=3", *SHORT, *SETTINGS["grpo"], f"out={tmp_path}")
    assert "disk is full" in message and not list(tmp_path.glob("*/.*safetensors"))
    assert main(["train", "resume=true", f"out={tmp_path}"]) == 0
    assert [row["step"] for row in metrics(tmp_path)] == [0, 1, 2, 3]


def test_weights_and_biases_gets_the_metrics(demos, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert main(["sft", f"data={demos}", "steps=2", "trackers=[wandb]", f"out={tmp_path}"]) == 0
    assert b"loss" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes()
