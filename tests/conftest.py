import gc
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

import vla_rl
from vla_rl.cli import main
from vla_rl.policies import Mini
from vla_rl.sim.env import LiberoEnv
from vla_rl.types import Episode, EpisodeSpec, Observation

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_runtest_setup():
    """Each test meets the signals as a new Python does. A shell's background job ignores Ctrl-C, for one."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})


def pytest_itemcollected(item):
    if "real_time" in item.fixturenames:
        item.add_marker("ros")


@pytest.fixture(scope="session")
def real_time():
    """For tests that race a watchdog, or need ROS. They run ahead of all other work, in a network of their own."""
    if not os.environ.get("VLA_RL_ISOLATED"):
        pytest.skip("run by scripts/test-ros")


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each film ends with a garbage collection, which would walk all that any test has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_reports():
    """Film in small frames, and leave plots undrawn: both would take longer than the short runs that they show.

    Commands that run in a process of their own write whole reports, and test_packaging.py looks into one.
    """
    savefig = Figure.savefig

    def save_unless_svg(figure, target, **settings):
        if settings.get("format") != "svg":
            savefig(figure, target, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vla_rl.evaluate._films.LiberoEnv", partial(LiberoEnv, image_size=16))
        patch.setattr(Figure, "savefig", save_unless_svg)
        yield


@pytest.fixture
def make_env():
    """Environments as users make them, closed after the test."""
    with ExitStack() as stack:

        def make(tasks="libero_object/0", num_envs=1, cameras=(), **kwargs):
            env = gymnasium.make_vec("vla_rl/Libero-v0", num_envs=num_envs, tasks=tasks, cameras=cameras, **kwargs)
            return stack.enter_context(closing(env))

        yield make


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("VLA_RL_TEST_DATA"):
        pytest.skip("VLA_RL_TEST_DATA does not name the folder of outside test files")
    return Path(os.environ["VLA_RL_TEST_DATA"])


@pytest.fixture(scope="session")
def opengl():
    from vla_rl.sim.runtime import select_device

    try:
        select_device()
    except vla_rl.UserError as error:
        if os.environ.get("VLA_RL_TEST_OPENGL") == "required":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def run_python():
    def run(code, *args, **env):
        command = [sys.executable, "-P", "-c", code, *map(str, args)]
        env = os.environ | {name: str(value) for name, value in env.items()}
        done = subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def refusal(capsys):
    """Run a command that must be refused, and return its one-line message."""

    def run(*words):
        capsys.readouterr()
        assert main([str(word) for word in words]) == 2
        message = capsys.readouterr().err.strip().splitlines()[-1]
        assert message.startswith("Error: ")
        return message

    return run


@pytest.fixture(scope="session")
def demos(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "d\N{LATIN SMALL LETTER E WITH ACUTE}mos, Bob's [1] ${x}"
    assert main(["demos", "env.tasks=libero_object/0", "episodes=4", "env.image_size=32", f"out={out}"]) == 0
    return out


@pytest.fixture(scope="session")
def cloned(demos):
    """A barely trained policy: enough to head for the object."""
    out = demos.with_name("cloned (1), v2")
    assert main(["sft", f"data={demos}", "steps=150", "policy.width=64", f"out={out}"]) == 0
    return out


@pytest.fixture(scope="session")
def spoiled(demos):
    """Three successes, then a stall, a drop, a retry and the wrong object."""
    words = ["env.tasks=libero_object/0", "episodes=3", "mistakes=4", "env.image_size=32"]
    assert main(["demos", *words, f"out={demos.with_name('spoiled')}"]) == 0
    return demos.with_name("spoiled")


@pytest.fixture(scope="session")
def new_policy():
    def make(head, seed=0):
        torch.manual_seed(seed)
        return Mini(
            ["go"], cameras=["wrist"], image_size=16, head=head, horizon=2, width=32, _text_vectors=torch.ones(1, 4)
        )

    return make


@pytest.fixture(scope="session")
def observe():
    def make(count, rng):
        keys = rng.integers(2**62, size=(count, 2))
        return Observation(
            {"wrist": np.zeros((count, 16, 16, 3), np.uint8)}, np.zeros((count, 8), np.float32), ["go"] * count, keys
        )

    return make


@pytest.fixture(scope="session")
def make_episode():
    def make(success, progress=(0, 0), **fields):
        moments = len(progress)
        fields = {"actions": None, "trace": {}, "log_prob": None, "steps": np.full(moments - 1, 2)} | fields
        fields.setdefault("costs", np.zeros(moments - 1))
        truth = {
            "state": np.zeros((moments, 8), np.float32),
            "privileged": np.zeros((moments, 8)),
            "progress": np.array(progress, float),
        }
        return Episode(EpisodeSpec(0, 0), "task", "go", success, False, images={}, **truth, **fields)

    return make
