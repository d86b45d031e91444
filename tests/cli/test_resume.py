"""Run folders: what may be resumed, what a record may not decide, and what a refusal leaves behind."""

import importlib
import json
import os
import shlex
import signal
from pathlib import Path

import pytest
import yaml

from vla_rl import UserError
from vla_rl._support.files import exclusive
from vla_rl.cli import main
from vla_rl.cli._config import prepare

RELEASED = json.loads(Path(__file__).with_name("released_configs.json").read_text())
CLONED = Path(__file__).parents[1] / "released" / "stored" / "cloned"
RESUME = ["resume=true", "out=runs/rl"]
GYM = RELEASED["train env=isaac_gym"]["env"] | {"tasks": ["Ant"]}
WATCHER = "class Watcher:\n    def __init__(self, level): pass\n    def progress(self, clip, instruction): pass\n"


@pytest.fixture
def stored(project):
    """Write runs/rl as version 0.1.0 left a run of PPO, with these changes to its config."""

    def write(**changes):
        out = project / "runs/rl"
        (out / "latest").mkdir(parents=True, exist_ok=True)
        (out / "latest/policy.safetensors").write_bytes((CLONED / "checkpoint/policy.safetensors").read_bytes())
        config = RELEASED["train recipe=quickstart_ppo"] | {"policy": str(CLONED), "out": "runs/rl"} | changes
        (out / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False, default_flow_style=None))
        return out

    return write


@pytest.fixture
def training(monkeypatch):
    """Put a function of the output folder in the place of the training loop."""
    module = importlib.import_module("vla_rl.train")

    def replace(work):
        monkeypatch.setattr(module, "train", lambda policy, make_env, out, **_: work(out))

    return replace


def with_model(**model):
    return RELEASED["train reward=milestones reward.model=truth"]["reward"] | {"model": model}


def refuse(out):
    with exclusive(out / "latest"):
        raise UserError("Refused.")


def test_a_runs_own_settings_may_be_repeated_and_only_some_changed(stored, refusal, contents):
    out = stored()
    before = contents(out)
    config = prepare("train", [*RESUME, "algorithm.gamma=0.97", "iterations=99"])
    assert (config["algorithm"]["episodes"], config["iterations"]) == (48, 99)
    assert prepare("train", [*RESUME, "recipe=quickstart_ppo", f"policy={CLONED}"])["iterations"] == 16
    for word, message in {
        "algorithm.gamma=0.5": "algorithm.gamma=0.97",
        "recipe=quickstart": "algorithm._target_=vla_rl.algorithms.PPO",
        "policy=runs": f"policy={CLONED}",
        "iterations=0": "iterations must be",
    }.items():
        assert message in refusal("train", *RESUME, word)
    assert contents(out) == before


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reward": {"_target_": "subprocess.call", "args": ["touch", "ran"]}}, ["reward._target_=subprocess.call"]),
        ({"reward": {"_target_": "vla_rl.sim.gym.GymEnv"}}, ["reward._target_=vla_rl.sim.gym.GymEnv"]),
        ({"algorithm": {"_target_": "script.Anything"}}, ["algorithm._target_=script.Anything"]),
        ({"policy_settings": {"_target_": "script.Anything"}}, ["policy._target_=script.Anything"]),
        ({"reward": with_model(_target_="os.system", command="touch ran")}, ["reward.model._target_=os.system"]),
        ({"reward": with_model(_target_="script.Anything")}, ["reward.model._target_=script.Anything"]),
        (
            {"reward": with_model(_target_="script.Watcher", level=[{"_target_": "os.system"}])},
            ["reward.model._target_=script.Watcher", "reward.model.level=[{_target_:os.system}]"],
        ),
        ({"env": GYM | {"simulator": "gymnasium", "tasks": ["script:Go-v0"]}}, ["env.tasks=script:Go-v0"]),
        (
            {"env": GYM | {"settings": {"python": "sh", "make": "script:make", "headless": True}}},
            ["env.settings.python=sh", "env.settings.make=script:make"],
        ),
    ],
)
def test_a_record_never_decides_what_code_runs(stored, refusal, contents, monkeypatch, changes, words):
    Path("script.py").write_text(f"open('ran', 'w').close()\nclass Anything: pass\n{WATCHER}")
    monkeypatch.syspath_prepend(Path.cwd())
    out = stored(**changes)
    before = contents(out)
    assert shlex.split(refusal("train", *RESUME).partition("add: ")[2]) == words
    assert not Path("ran").exists()
    assert contents(out) == before


def test_named_again_a_simulators_program_returns_with_its_other_settings(stored, refusal):
    stored(env=GYM | {"settings": {"python": "/opt/isaac/python", "headless": False}})
    settings = prepare("train", [*RESUME, "env.settings.python=/opt/isaac/python"])["env"]["settings"]
    assert settings == {"python": "/opt/isaac/python", "headless": False}
    stored(reward={"_target_": "subprocess.call"})
    assert "cannot change" in refusal("train", *RESUME, "reward._target_=my_parts.Distance")


def test_a_progress_model_resumes_unaided_and_its_values_are_not_evaluated(stored, monkeypatch):
    Path("installed").mkdir()
    Path("installed/my_watcher.py").write_text(WATCHER)
    monkeypatch.syspath_prepend("installed")
    model = {"_target_": "my_watcher.Watcher", "level": "${oc.env:HOME}"}
    stored(reward=with_model(**model))
    assert prepare("train", [*RESUME, "iterations=${validate_every}"])["reward"]["model"] == model


def test_relative_paths_are_found_from_another_folder_and_can_be_corrected(stored, project, monkeypatch, refusal):
    out = stored(demos="runs/demos")
    for name in ("runs/demos", "other"):
        Path(name).mkdir()
    monkeypatch.chdir("other")
    words = ["resume=true", f"out={out}"]
    assert prepare("train", words)["demos"] == str(project / "runs/demos")
    assert "cannot change" in refusal("train", *words, "demos=.")
    (project / "runs/demos").rename("moved")
    assert prepare("train", [*words, "demos=moved"])["demos"] == "moved"


def test_a_cut_record_is_refused(stored, refusal):
    record = stored() / "config.yaml"
    text = record.read_text()
    for length in (0, 40, text.index("seed:"), text.index("policy_settings")):
        record.write_text(text[:length])
        assert "restore the file" in refusal("train", *RESUME)


def test_results_without_latest_are_never_overwritten(stored, refusal, contents):
    out = stored()
    (out / "latest").rename(out / "checkpoint")
    before = contents(out)
    assert "no latest/" in refusal("train", *RESUME)
    assert contents(out) == before


def test_a_refused_resume_leaves_the_record_and_a_stopped_one_updates_it(stored, training, refusal, contents, capsys):
    out = stored()
    words = [*RESUME, "iterations=99", "env.tasks=null"]
    for lock in ("config.yaml", "latest"):  # the command line's, and that of `train` itself
        with exclusive(out / lock):
            before = contents(out)
            assert "Another process" in refusal("train", *words)
            assert contents(out) == before
        (out / f".{lock}.lock").unlink(missing_ok=True)
    training(refuse)
    before = contents(out)
    assert "Refused" in refusal("train", *words)
    assert contents(out) == before

    training(lambda out: os.kill(os.getpid(), signal.SIGTERM))
    assert main(["train", *words]) == 130
    assert "Stopped. To go on: vla-rl train resume=true out=runs/rl" in capsys.readouterr().err
    assert prepare("train", RESUME)["iterations"] == 99
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_run_that_its_audit_stopped_can_be_started_again(project, training, refusal, contents):
    def fail_audit(out):
        (out / "audit").mkdir()
        refuse(out)

    words = ["train", f"policy={CLONED}", "out=rl"]
    training(fail_audit)
    refusal(*words)
    before = contents(project / "rl")
    training(refuse)
    refusal(*words, "seed=1")
    assert contents(project / "rl") == before
    Path("rl/latest").mkdir()  # as a kill in the first save leaves it
    Path("rl/latest/.scratch.policy.safetensors").touch()
    training(lambda out: (out / "result.json").touch())
    assert main([*words, "seed=1"]) == 0
    assert sorted(os.listdir("rl")) == ["config.yaml", "result.json"]
    assert "not empty" in refusal(*words)


def test_a_users_own_config_is_not_taken_for_a_dead_run(project, refusal):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("policy: scripted")
    assert "not empty" in refusal("eval", "config=mine/config.yaml", "out=mine")


@pytest.mark.parametrize("out", [".", "../link", "new/deep"])
def test_a_refusal_removes_only_the_folders_that_it_made(tmp_path, monkeypatch, refusal, out):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    assert "Name the tasks" in refusal("eval", "policy=scripted", f"out={out}")
    assert os.listdir(tmp_path / "link") == []
