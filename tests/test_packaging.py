"""Install the package as users do, outside the checkout, and run the main job from it."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import imageio.v3 as iio
import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(source, tmp_path):
    """Into a new environment that borrows this one's dependencies, but not its editable vla-rl."""
    copy, prefix = tmp_path / "source", tmp_path / "env"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    if source == "wheel":
        run(sys.executable, "-m", "build", cwd=copy)  # the wheel is built from the sdist
        target = next(copy.glob("dist/*.whl"))
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Test"],
        ):
            run("git", *words, cwd=copy)
        target = f"git+{copy.as_uri()}"
    venv.create(prefix)
    run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-deps", target, cwd=tmp_path)
    shutil.rmtree(copy)
    packages = next(prefix.glob("lib/*/site-packages"))
    assert {path.name for path in packages.iterdir() if path.suffix != ".dist-info"} == {"vla_rl"}
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(prefix / "bin/python", "-c", "import vla_rl.sim; print(vla_rl.sim.__file__)", cwd=tmp_path).startswith(
        str(prefix)
    )
    return prefix


def installed_files(prefix):
    package = next(prefix.glob("lib/*/site-packages/vla_rl"))
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(package): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    return install("wheel", tmp_path_factory.mktemp("wheel"))


def test_the_main_job_runs_from_an_installed_copy(from_wheel, tmp_path):
    short = "env.max_steps=16 episodes=1 validation_episodes=1 iterations=1 algorithm.groups=1"
    for words in (
        "demos env.tasks=libero_object/0 episodes=1 env.image_size=32 out=demos",
        "sft data=demos steps=60 out=cloned",
        f"train recipe=quickstart policy=cloned {short} out=rl",
        "eval policy=rl episodes=1 env.max_steps=8 out=scored",
        "eval policy=mini-libero env.tasks=libero_object/0 episodes=1 env.max_steps=8 out=shipped",
    ):
        run(from_wheel / "bin/vla-rl", *words.split(), cwd=tmp_path)
    assert json.loads((tmp_path / "scored/result.json").read_text())["episodes"] == 1

    report = (tmp_path / "rl/report.html").read_text()
    films = [base64.b64decode(data) for data in re.findall(r'video/mp4;base64,([^"]+)', report)]
    plots = [base64.b64decode(data) for data in re.findall(r'image/svg\+xml;base64,([^"]*)', report)]
    assert [iio.imread(film, plugin="pyav", index=0).shape for film in films] == [(256, 512, 3)] * 2
    assert b"validation success" in plots[0]


def test_installing_from_git_gives_the_same_files(from_wheel, tmp_path):
    from_git = install("git", tmp_path)
    assert installed_files(from_git) == installed_files(from_wheel)
    assert "train" in run(from_git / "bin/vla-rl", "--help", cwd=tmp_path)


@pytest.mark.parametrize("imports", ["vla_rl, gymnasium", "gymnasium, vla_rl"])
def test_the_environment_is_registered_whichever_is_imported_first(run_python, imports):
    assert run_python(f"import {imports}; print(gymnasium.spec('vla_rl/Libero-v0').id)").strip() == "vla_rl/Libero-v0"
