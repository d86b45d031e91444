"""Every long command, stopped and resumed with one command line, ends as an unbroken run does.

tests/stop_at_random.py does the same with real processes and signals.
"""

import errno
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from vla_rl import UserError, assess
from vla_rl._nn import snapshots
from vla_rl._output.journal import Journal
from vla_rl._output.report import Report
from vla_rl.assess import _fit
from vla_rl.checkpoint import load_policy
from vla_rl.cli import main
from vla_rl.demos import _dataset
from vla_rl.evaluate import evaluate
from vla_rl.policies import Mini, _mini
from vla_rl.sft import sft

TESTS = Path(__file__).parents[1]
STORED = TESTS / "released" / "stored"
outputs = runpy.run_path(str(TESTS / "stop_at_random.py"))["outputs"]
SHORT = "env.max_steps=16 env.num_envs=2"
COMMANDS = {
    "demos": f"demos policy=cloned rollouts=true episodes=5 {SHORT}",
    "sft": "sft data=demos steps=6 batch_size=4 policy.width=16",
    "eval": f"eval policy=cloned compare=scripted greedy=false episodes=3 {SHORT}",
    "train": "train policy=cloned algorithm=grpo algorithm.groups=1 algorithm.group_size=2 reward=stage iterations=1 "
    f"patience=null episodes=3 validation_episodes=1 {SHORT}",
    "critic": "critic policy=cloned data=demos steps=6",
    "Q audit": f"critic audit policy=cloned steering=q moments=5 candidates=2 {SHORT}",
    "fit": "progress fit data=demos steps=4 image_size=32",
    "score": "progress score data=demos model=counter frames=4",
    "curate": "progress curate data=demos model=truth frames=4 keep=0.5",
    "bench": "progress bench data=demos model=counter,truth frames=3",
    "audit": "progress audit data=demos model=counter frames=8",
}


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    """Work beside a small data set and policy, save at every step, and spend no time on reports."""
    for name in ("demos", "cloned", "q"):
        shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(snapshots, "_SECONDS", 0)
    monkeypatch.setattr(snapshots, "_WORK_PER_SAVE", 0)
    monkeypatch.setattr(_dataset, "_EPISODES_A_FILE", 2)
    monkeypatch.setattr(_fit, "_POOL_BYTES", 1)
    monkeypatch.setattr(_fit, "_MIN_CLIPS", 1)
    monkeypatch.setattr(_fit, "_SHOWN_EPISODES", 0)
    monkeypatch.setattr(_mini, "embed", lambda encoder, text: torch.ones(4))
    monkeypatch.setattr("vla_rl.evaluate._films.leads", lambda: False)
    for method in ("curves", "clip"):
        monkeypatch.setattr(Report, method, lambda *_, **__: None)


@pytest.fixture
def writes(monkeypatch):
    """The names of the files that are saved. `writes.before[n]` is called just before the nth is."""

    class Writes(list):
        before = {}  # noqa: RUF012

    seen = Writes()
    rename = Path.replace

    def watched(scratch, path):
        seen.before.pop(len(seen), lambda: None)()
        seen.append(Path(path).name)
        return rename(scratch, path)

    monkeypatch.setattr(Path, "replace", watched)
    return seen


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def break_off():
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_that_is_stopped_again_and_again_ends_as_an_unbroken_one(name, writes, contents):
    words = COMMANDS[name].split()
    assert main([*words, "out=whole"]) == 0
    unbroken = list(writes)
    writes.clear()

    rng = np.random.default_rng(list(name.encode()))
    line = [*words, "resume=true", "out=broken"]
    for stop, earliest in ((terminate, 2), (break_off, 0)):
        writes.before[len(writes) + earliest + int(rng.integers(len(unbroken) // 2 - 1))] = stop
        assert main(line) == 130
    assert not Path("broken/result.json").exists()
    Path("broken").mkdir(exist_ok=True)  # a run that is stopped before its first save leaves nothing
    Path("broken/.0123abcd.result.json").touch()  # as a kill in a save leaves it
    assert main(line) == 0
    assert outputs("broken") == outputs("whole")
    # No work that had been saved was done again.
    assert sum(file.endswith(".npz") for file in writes) <= sum(file.endswith(".npz") for file in unbroken) + 2

    finished = contents(Path("broken"))
    assert main(line) == 0
    assert outputs("broken") == outputs("whole")
    assert contents(Path("broken"))[Path("broken/result.json")] == finished[Path("broken/result.json")]


def test_a_killed_process_goes_on_from_its_last_episode():
    Path("dying.py").write_text(
        "import os\n"
        "class Model:\n"
        "    def progress(self, clip, instruction):\n"
        "        if clip.seed == 1 and os.environ.get('DIE'):\n"
        "            os.kill(os.getpid(), 9)\n"
        "        with open('asked', 'a') as file:\n"
        "            file.write(str(clip.seed))\n"
        "        return clip.frames.mean((1, 2, 3))\n"
    )
    words = ["progress", "score", "data=demos", "model._target_=dying.Model", "frames=4", "resume=true"]
    killed = subprocess.run([sys.executable, "-m", "vla_rl", *words, "out=broken"], env=os.environ | {"DIE": "1"})
    assert killed.returncode == -signal.SIGKILL
    assert main([*words, "out=broken"]) == 0
    asked = Path("asked").read_text()
    assert main([*words, "out=whole"]) == 0
    assert Path("asked").read_text() == 2 * asked and outputs("broken") == outputs("whole")


def test_from_python_sigterm_saves_a_marked_policy_and_only_the_same_run_goes_on(writes, contents, capsys):
    arguments = {"steps": 5, "batch_size": 4, "policy_settings": {"width": 16}, "resume": True}
    writes.before[2] = terminate
    with pytest.raises(KeyboardInterrupt):
        sft("demos", "out", **arguments)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    load_policy("out")
    assert "stopped after 2 of 5 steps" in capsys.readouterr().err
    assert "2 of 5 steps" in Path("out/checkpoint/README.md").read_text()

    before = contents(Path("out"))
    for change, message in [
        ({"resume": False}, "add resume=true"),
        ({"seed": 1}, "began with seed=0"),
        ({"policy_settings": {"width": 32}}, "another model"),
    ]:
        with pytest.raises(UserError, match=message):
            sft("demos", "out", **arguments | change)
    with pytest.raises(UserError, match="began with command=sft"):
        assess.fit("demos", "out", resume=True)
    assert contents(Path("out")) == before

    assert sft("demos", "out", **arguments) == sft("demos", "out", **arguments)
    load_policy("out")
    assert "partly" not in capsys.readouterr().err


def test_a_checkpoint_that_no_stopped_run_left_is_never_overwritten(refusal, contents):
    Path("cloned/result.json").unlink(missing_ok=True)
    before = contents(Path("cloned"))
    assert "not empty" in refusal("sft", "resume=true", "out=cloned")
    assert contents(Path("cloned")) == before


def test_one_score_never_mixes_two_policies(make_env, writes):
    def score(policy):
        def env():
            return make_env(cameras=policy.cameras, image_size=policy.image_size, max_steps=1)

        return evaluate(policy, env, "out", episodes=2, resume=True)

    policy = load_policy("cloned")
    writes.before[2] = terminate
    with pytest.raises(KeyboardInterrupt):
        score(policy)
    next(policy.parameters()).data += 0.1
    with pytest.raises(UserError, match=f"began with policy={Mini.__name__}"):
        score(policy)


@pytest.mark.parametrize("command", ["score", "bench"])
def test_a_record_does_not_choose_a_progress_models_class(command, writes, refusal):
    writes.before[3] = terminate
    assert main(["progress", command, "data=demos", "model=counter", "out=out"]) == 130
    record = Path("out/config.yaml")
    record.write_text(record.read_text().replace("vla_rl.progress.FrameCounter", "os.system"))
    assert "add: model._target_=os.system" in refusal("progress", command, "resume=true", "out=out")


@pytest.mark.parametrize("command", ["score", "curate", "bench"])
def test_nothing_scored_is_a_refusal(command, refusal):
    Path("torn.mp4").write_bytes(bytes(99))
    words = ["progress", command, "data=torn.mp4", "instruction=go", "model=counter", "out=out"]
    assert "No episode can be scored" in refusal(*words)
    assert not Path("out").exists()


def test_a_name_that_is_not_utf8_is_kept_and_a_failed_report_costs_no_result(monkeypatch):
    Path("videos").mkdir()
    name = os.fsdecode(b"caf\xe9.mp4")
    shutil.copy(next(Path("demos").rglob("*.mp4")), Path("videos", name))
    words = ["progress", "score", "data=videos", "instruction=go", "model=counter", "resume=true", "out=out"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Report, "table", lambda *_: 1 / 0)
        main(words)
    assert json.loads(Path("out/result.json").read_text())["episodes"][0]["name"] == r"caf\udce9.mp4"
    assert main(words) == 0 and "caf" in Path("out/report.html").read_text()


def test_a_full_disk_gets_a_plain_message_and_loses_nothing(writes, refusal):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    writes.before[3] = fill
    words = [*COMMANDS["bench"].split(), "resume=true", "out=out"]
    assert "The disk is full" in refusal(*words)
    assert main(words) == 0 and writes.count("model0-0.npz") == 1


def test_a_damaged_entry_is_named(tmp_path):
    journal = Journal(tmp_path / "out", "eval")
    journal.save("entry", {"values": np.arange(9.0), "score": np.float32(0.5)})
    file = journal.folder / "entry.npz"
    whole = file.read_bytes()
    for damaged in (b"", whole[:-30], whole.replace(b"0.5", b"0.6"), whole.replace(np.float64(8).tobytes(), bytes(8))):
        file.write_bytes(damaged)
        with pytest.raises(UserError, match=r"entry\.npz is damaged"):
            journal.load("entry")
