"""Keys, defaults, help, and the refusal of bad values."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st

from vla_rl import UserError
from vla_rl.cli import dump_config, main
from vla_rl.cli._commands import COMMANDS
from vla_rl.cli._config import parse, prepare
from vla_rl.cli._layers import flatten
from vla_rl.cli._words import parse_override, read_words

# What version 0.1.0 made of each of these command lines.
RELEASED = json.loads(Path(__file__).with_name("released_configs.json").read_text())
# The one default that has changed since: its authors now advise another checkpoint.
SUPERSEDED = "tanhuajie2001/Robo-Dopamine-GRM-3B"
ROOT = Path(__file__).parents[2]


def split(line):
    words = line.split()
    length = 2 if words[0] == "progress" or words[:2] == ["critic", "audit"] else 1
    return " ".join(words[:length]), words[length:]


def assert_holds(config, released, where):
    """New keys may have been added since."""
    for key, value in released.items():
        if isinstance(value, dict) and key not in ("shift", "views"):
            assert_holds(config[key], value, where)
        elif value != SUPERSEDED:
            assert (config[key], type(config[key])) == (value, type(value)), (where, key)


def test_released_command_lines_give_the_released_values():
    for line, released in RELEASED.items():
        config = parse(*split(line))
        assert_holds(config, released, line)
        sections = {"env", "algorithm", "reward", "curriculum"}
        assert sections & config.keys() == sections & released.keys(), line


def test_every_released_config_can_be_given_as_a_file(tmp_path):
    for line, released in RELEASED.items():
        if "out" not in released:  # it stored none
            continue
        (tmp_path / "stored.yaml").write_text(yaml.safe_dump(released, default_flow_style=None))
        assert_holds(parse(split(line)[0], [f"config={tmp_path / 'stored.yaml'}"]), released, line)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_parse_and_every_released_key_with_its_help(command, capsys):
    assert main([*command.split(), "--help"]) == 0
    text = capsys.readouterr().out
    examples = re.findall(rf"^  vla-rl {command}(.*)$", text, re.MULTILINE)
    assert examples
    for line in examples:
        parse(command, shlex.split(line))

    listed = [(key, yaml.safe_load(value)) for key, value in re.findall(r"^ *(\w+): (.+?)  +# \S", text, re.MULTILINE)]
    for key, value in flatten(RELEASED.get(command) or RELEASED.get(f"{command} model=counter", {})).items():
        if not key.endswith("_target_") and key != "model":
            assert (key.rpartition(".")[2], value) in listed


def test_the_docs_name_only_commands_that_parse(tmp_path, monkeypatch):
    pages = "\n".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    monkeypatch.chdir(tmp_path)
    for name, text in re.findall(r"```yaml\n# (\S+\.yaml)\n(.*?)```", pages, re.DOTALL):
        Path(name).write_text(text)
    Path("runs/rl").mkdir(parents=True)
    Path("runs/rl/config.yaml").write_text(dump_config(RELEASED["train"]))
    code = "".join(pages.split("```")[1::2]).replace("\\\n", "")
    lines = re.findall(r"^vla-rl (critic audit|(?:progress |preferences )?[a-z]+)([^#\n]*)", code, re.MULTILINE)
    assert len(lines) > 10
    for command, text in lines:
        words = shlex.split(text)
        if not {"-m", "--help"} & set(words):
            assert parse(command, words)


@settings(max_examples=25)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map("a{}z".format))
def test_paths_are_taken_literally(path):
    config = parse("sft", [f"data={path}", f"out={path}"])
    assert config["data"] == config["out"] == yaml.safe_load(dump_config(config))["out"] == path


def test_values_are_read_as_hydra_reads_them():
    scalars = ["0", "-0", "-12", "1.50", "1e-4", "2e3", "007", "1_000", ".5", "true", "True", "NULL", "null", "inf"]
    scalars += ["infinite", "e5", "_1", "a/b.c", "cuda:0", "Line-v0", "/opt/x", "nullable"]
    for text in [*scalars, *(f"[{scalar},1]" for scalar in scalars), "[]", "[a, b]"]:
        ours = read_words("train", [f"reward.x={text}"], ())["reward.x"]
        assert repr(ours) == repr(OverridesParser.create().parse_override(f"x={text}").value())


def test_task_lists_and_shifts(tmp_path):
    odd = tmp_path / "Bob's, [old].bddl"
    odd.touch()

    def env(*words):
        return parse("train", words)["env"]

    assert env(f"env.tasks={odd}")["tasks"] == env(f"env.tasks='{odd}'")["tasks"] == [str(odd)]
    assert env(f"env.tasks=[libero_goal/0, {odd},'libero_10']")["tasks"] == ["libero_goal/0", str(odd), "libero_10"]
    for words in (["env.shift={milk_1:[0,0.1]}"], ["env.shift.milk_1=[0,0.1]"]):
        assert env("recipe=quickstart", *words)["shift"] == {"milk_1": [0, 0.1]}
    both = env("env.shift.milk_1=[0,0.1]", "env.shift={basket_1:[0.1,0]}")["shift"]
    assert both == {"basket_1": [0.1, 0], "milk_1": [0, 0.1]}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [('"open it"', "open it"), ('"A" goes on "B"', '"A" goes on "B"'), ("don't, [ever] = ${stop}",) * 2],
)
def test_only_quotes_that_enclose_an_instruction_are_removed(typed, meant):
    assert parse("deploy", [f"instruction={typed}"])["instruction"] == meant


def test_an_optional_part_can_be_left_out():
    assert "curriculum" not in parse("train", ["recipe=vla_rl", "reward.model=truth", "curriculum=null"])
    assert "reward" not in parse("deploy", ["recipe=arm", "reward=null"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train env.shift=0.1,0", "write 'env.shift=[0.1,0]'"),
        ("train env.shift=[0.1,0] env.shift.milk_1=[0,0.1]", "not both"),
        ("train env.perturb=true", "env.perturb must be a name or a list"),
        ("train env.cameras=1", "env.cameras must be a name or a list"),
        ("train trackers=true", "trackers must be a name or a list"),
        ("train out=~nouser/x", "user who does not exist"),
        ("train device=meta", "holds no weights"),
        ("train algorithm=null", "Unknown algorithm"),
        ("train algorithm.learning_rate=false", "must be a number"),
        ("train algorithm.groups=1000000000", "algorithm.groups must be a whole number from"),
        ("train algorithm.group_size=1000000000", "algorithm.group_size must be a whole number from"),
        ("train algorithm=ppo algorithm.episodes=1000000000", "algorithm.episodes must be a whole number from"),
        ("train algorithm=ppo algorithm.value_bins=1000000000", "algorithm.value_bins must be a whole number from"),
        ("train env.max_steps=1000000000", "env.max_steps must be a whole number from"),
        ("train episodes=${nothing}", "Cannot evaluate"),
        ("train gamma=0.9", "Unknown key 'gamma'"),
        ("train curriculum.window=3", "First choose one of curriculum="),
        ("train policy.device=cpu", "Use policy=, device="),
        ("train reward._target_=", "must name a class"),
        ("deploy recipe=quickstart", "In recipe=quickstart: Unknown key"),
        ("sft cameras=3", "cameras must be a name or a list"),
        ("sft learning_rate=false", "must be a number"),
        ("sft policy.width=wide", "policy.width must be a whole number"),
        ("progress fit encoder=", "encoder must be"),
        ("progress fit steps=1000000000000", "steps must be a whole number from"),
        ("progress audit model=counter env.engine=warp", "Unknown key 'env.engine'"),
        ("eval policy=scripted env.tasks=libero_object/10", "has tasks 0 to 9"),
    ],
)
def test_bad_values_are_refused(line, message):
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(*split(line))


def test_no_value_of_any_key_ends_in_a_traceback(tmp_path):
    """A file can give any key any type, which words cannot."""
    lines = ["train recipe=vla_rl reward.model=truth", "train env=robosuite", "progress score model=dopamine"]
    lines += ["progress bench model=counter", "progress fit", "sft", "eval", "serve", "deploy", "rehearse", "critic"]
    file = tmp_path / "odd.yaml"
    refused = 0
    for line in lines:
        command, words = split(line)
        for key in {*flatten(parse(command, words)), "env", "reward.model", "recipe", "defaults"}:
            for value in ("null", "true", "-1.5", "[[1]]", "{a: {b: 1}}"):
                file.write_text(f"{key}: {value}")
                with contextlib.suppress(UserError):
                    refused += 1
                    parse(command, [f"config={file}", *(word for word in words if not word.startswith("recipe"))])
                    refused -= 1
    assert refused > 500


def test_a_refusal_imports_nothing_heavy(run_python):
    code = """
import sys
from vla_rl.cli import main
for line in sys.argv[1:]:
    assert main(line.split()) == 2
print(*sorted({"torch", "mujoco", "numba", "numpy", "gymnasium", "hydra", "omegaconf"} & set(sys.modules)))
"""
    lines = [
        "train policy=runs/x recipe=quickstart algorithm=ppo env.perturb=[camra]",
        "train policy=runs/x reward._target_=torch.nn.Linear iterations=1.5",
        "eval policy=runs/x env.tasks=libero_objects/0",
        "train policy=runs/x env.shift={basket_1:[x],plate_1:[0.1,-0.2]}",
        "train policy=runs/x env.shift=0.1,0",
        "sft data=runs/x policy.horizon=100000",
        "progress score data=x model=gvl model.shots=true",
    ]
    assert run_python(code, *lines).split() == []


@pytest.mark.parametrize(
    "text", ["{a_1:[0.1,-2]}", "{a:[1],b:[x,null]}", "{a:[1e-3,+2]}", "{true:[1]}", "{a:[.5,1_0]}"]
)
def test_a_mapping_is_read_as_hydra_reads_it(text):
    assert read_words("train", [f"env.shift={text}"], ()) == {"env.shift": parse_override("env.shift", text).value()}


def test_a_length_in_episodes_lifts_the_default_iterations():
    assert parse("train", ["max_episodes=999"])["iterations"] is None
    assert parse("train", ["max_episodes=999", "iterations=50"])["iterations"] == 50
    assert parse("train", ["max_episodes=999", "recipe=quickstart"])["iterations"] == 16
