"""What release 0.1.0 stored still opens and resumes, and what was written against it still runs.

Numbers are compared loosely enough for another processor's rounding. `record.py` compares them exactly.
"""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from vla_rl import train
from vla_rl.checkpoint import save_policy
from vla_rl.policies import Mini

HERE = Path(__file__).parent
NUMBERS = json.loads((HERE / "stored" / "numbers.json").read_text())
spec = importlib.util.spec_from_file_location("record", HERE / "record.py")
record = importlib.util.module_from_spec(spec)
spec.loader.exec_module(record)

# Differences of nearly equal numbers, or digests: rounding decides them.
UNSTEADY = {"digest", "kl", "ratio_gap", "explained_variance"}
NEW_DEFAULTS = {
    "vla_rl.progress:Dopamine": ["vlm"],  # its authors advise against the weights that it named
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Work in a copy of the stored folder."""
    shutil.copytree(HERE / "stored", tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")
    monkeypatch.syspath_prepend(HERE)


def assert_holds(found, released, where="", tolerance=0.02):
    """Every released value is still there. New keys may stand beside them."""
    if isinstance(released, dict):
        for key in released.keys() - UNSTEADY:
            assert key in found, f"{where}/{key}"
            assert_holds(found[key], released[key], f"{where}/{key}", tolerance)
    elif isinstance(released, list):
        assert len(found) == len(released), where
        for index, (now, then) in enumerate(zip(found, released, strict=True)):
            assert_holds(now, then, f"{where}/{index}", tolerance)
    elif isinstance(released, float):
        assert found == pytest.approx(released, rel=tolerance, abs=tolerance / 10), where
    else:
        assert found == released, where


def test_stored_models_give_the_same_actions_values_and_progress(stored):
    assert_holds(record.model_outputs(), NUMBERS["outputs"], tolerance=1e-3)


@pytest.mark.parametrize("name", record.RESUMED)
def test_a_stored_run_resumes_as_it_did(stored, name):
    record.run(name, "train resume=true iterations=2")
    assert_holds(record.run_numbers(name), NUMBERS[f"{name}, resumed"])


@pytest.mark.parametrize("name", ["demos", "cloned", "grpo", "ppo", "scored", "fitted", "curated"])
def test_a_seeded_command_gives_the_same_numbers(stored, name):
    shutil.rmtree(name)
    as_released = {"ppo": " algorithm.value_features=false", "cloned": " policy.deviation=0.2"}
    record.run(name, record.COMMANDS[name] + as_released.get(name, ""))
    assert_holds(record.run_numbers(name), NUMBERS[name])


def test_a_stored_curation_still_names_the_stored_episodes(stored):
    curation = json.loads(Path("curated/curation.json").read_text())
    curation["episodes"][0]["keep"] = True
    Path("curated/curation.json").write_text(json.dumps(curation))
    record.run("again", "sft data=demos curation=curated steps=1 policy.width=16")
    assert record.run_numbers("again")["result"]["episodes"] == 1


def test_every_released_call_still_binds():
    """A new argument must have a default, and come after the old ones if it can be given by position."""
    released = json.loads((HERE / "stored" / "interface.json").read_text())
    present = record.interface()
    for name, old in released.items():
        assert name in present
        new = present[name]
        positional = [each for each in old if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        changed = [each[0] for each in old if each not in new]
        assert changed == NEW_DEFAULTS.get(name, []), name
        required = [each for each in new if "empty" in each[2] and not each[1].startswith("VAR")]
        assert [each for each in required if each not in old] == [], name


@pytest.mark.parametrize("program", sorted((HERE / "programs").glob("*.txt")), ids=lambda path: path.stem)
def test_a_documented_program_runs(stored, program):
    """Each is the released manual's text. Only its budgets are cut, by the wrapper below."""
    shutil.copytree("demos", "runs/demos")
    save_policy(Mini(["pick up the alphabet soup and place it in the basket"], width=16), "runs/cloned")
    full = train.train

    def brief(policy, make_env, out, *, algorithm, reward):
        algorithm.groups = 1
        algorithm.group_size = 2
        budgets = {"iterations": 1, "episodes": 1, "validation_episodes": 1, "patience": None}
        return full(
            policy, lambda: make_env(num_envs=2, max_steps=16), out, algorithm=algorithm, reward=reward, **budgets
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "train", brief)
        exec(program.read_text(), {})
