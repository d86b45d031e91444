"""scripts/gpu-check as a user without a GPU runs it. on_second_device/planted_faults.py makes each check fail."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vla_rl._gpu_check import plan
from vla_rl._gpu_check.__main__ import main

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu-check"
# A Python that has torch, transformers and peft, and neither vla-rl nor its other dependencies.
BARE_PYTHON = """
import importlib.metadata, sys

for name in "av gymnasium h5py hydra imageio matplotlib msgpack mujoco numba omegaconf pandas pyarrow scipy".split():
    sys.modules[name] = None
find = importlib.metadata.Distribution.from_name
importlib.metadata.Distribution.from_name = lambda name: find("not-installed" if name == "vla-rl" else name)
"""
# Stands in for a worker. It passes each check, but dies in the one that is named, or before the first.
DYING_WORKER = """#!{python}
import json, os, pathlib, signal, sys, time

def interrupt_parent(parent=os.getppid()):
    os.kill(parent, signal.SIGINT)
    time.sleep(20)

scratch, device, *names = sys.argv[4:]
if {victim!r} is None:
    sys.exit("ModuleNotFoundError: No module named 'torch'")
folder = pathlib.Path(scratch, "outcomes")
folder.mkdir()
for name in names:
    if name == {victim!r}:
        print("an illegal memory access", file=sys.stderr, flush=True)
        {ending}
    (folder / f"{{name}}.json").write_text(json.dumps(dict(passed=True, detail="", seconds=0, error=float("nan"))))
"""


def test_it_passes_with_only_torch_transformers_and_peft(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_PYTHON)
    only = "mini,oft.agrees_with_cpu,oft.save_and_load,vlm.agrees_with_cpu,ranks,warp"
    done = subprocess.run(
        [SCRIPT, "out=a report", "device=second", f"only={only}"],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    report = (tmp_path / "a report" / "report.md").read_text()
    assert done.returncode == 0, report
    checks = json.loads((tmp_path / "a report" / "result.json").read_text())["checks"]
    not_run = {name for name, check in checks.items() if check["passed"] is None}
    assert not_run == {"mini.speed", "ranks", "warp"}
    assert "msgpack" in checks["ranks"]["detail"]
    assert "9 passed, 0 failed, 3 not run" in report


@pytest.fixture
def run_with_dying_worker(tmp_path, monkeypatch):
    def run(victim, ending="os.kill(os.getpid(), signal.SIGKILL)"):
        worker = tmp_path / "python"
        worker.write_text(DYING_WORKER.format(python=sys.executable, victim=victim, ending=ending))
        worker.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(worker))
        status = main([f"out={tmp_path / 'out'}", "only=oft"])
        checks = json.loads((tmp_path / "out" / "result.json").read_text())["checks"]
        assert list(checks) == plan.select(["device", "oft"])
        return status, [check["passed"] for check in checks.values()], (tmp_path / "out" / "report.md").read_text()

    return run


def test_a_crash_fails_its_own_check_and_the_others_go_on(run_with_dying_worker):
    status, verdicts, report = run_with_dying_worker("oft.updates")
    assert (status, verdicts) == (1, [True, True, True, False, True, True, True])
    assert "an illegal memory access" in report


def test_a_python_without_torch_fails_every_check(run_with_dying_worker):
    status, verdicts, report = run_with_dying_worker(None)
    assert (status, verdicts) == (1, [False] * 7)
    assert "No module named 'torch'" in report


def test_ctrl_c_keeps_what_was_found(run_with_dying_worker):
    # Again and again, since Python notices a signal late if it comes just before a wait, or reaches another thread.
    status, verdicts, _ = run_with_dying_worker("oft.updates", "while True: interrupt_parent()")
    assert (status, verdicts) == (130, [True, True, True, None, None, None, None])


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("only=oftt", "Did you mean oft"),
        ("device=tpu", "Choose from: auto, cuda, second"),
        ("outt=x", "Did you mean out"),
        ("out=", "needs a value"),
        (f"out={Path(__file__).parent}", "nothing is ever overwritten"),
        (f"out={__file__}/below", "Check the path"),
    ],
)
def test_bad_words_are_refused_before_any_check(capsys, word, message):
    assert main([word]) == 2
    assert message in capsys.readouterr().err
