"""Config files and recipes."""

import re
from pathlib import Path

import pytest

from vla_rl import UserError
from vla_rl.cli._classes import builder
from vla_rl.cli._config import parse
from vla_rl.cli._layers import recipe_names

STORED = Path(__file__).parents[1] / "released" / "stored"


def test_words_override_recipes_which_override_the_config_file(project):
    Path("base.yaml").write_text("recipe: quickstart\nseed: 1\niterations: 2\npatience: 2\nalgorithm: {epochs: 9}")
    Path("a.yaml").write_text("iterations: 3\npatience: 3\nepisodes: 3")
    Path("b, too.yaml").write_text("patience: 4\nepisodes: 4\nalgorithm.learning_rate: 1e-4")
    for recipes in ("a.yaml,b, too.yaml", "[a.yaml,b, too.yaml]"):
        config = parse("train", ["episodes=5", f"recipe={recipes}", "config=base.yaml"])
        assert [config[key] for key in ("seed", "iterations", "patience", "episodes")] == [1, 3, 4, 5]
        assert [config["algorithm"][key] for key in ("groups", "epochs", "learning_rate")] == [6, 9, 1e-4]


@pytest.mark.parametrize(
    "text",
    [
        "algorithm: ppo\nalgorithm.gamma: 0.5",
        "defaults:\n  - algorithm: ppo\n  - _self_\nalgorithm:\n  gamma: 0.5",
        "algorithm: {_target_: vla_rl.algorithms.PPO, gamma: '${env.shift[1]}'}\nenv: {shift: [0, 0.25]}",
    ],
)
def test_the_ways_to_choose_a_part_and_set_its_keys(project, text):
    Path("mine.yaml").write_text(text)
    algorithm = parse("train", ["recipe=mine.yaml"])["algorithm"]
    assert algorithm["_target_"].endswith("PPO")
    assert algorithm["gamma"] == (0.25 if "$" in text else 0.5)


def test_recipes_and_words_set_a_policys_settings(project):
    Path("tuned.yaml").write_text("policy_settings: {lora: 32, checkpointing: true}")
    config = parse("train", ["recipe=tuned.yaml", "policy.lora=8", "policy.base=my models/a,b"])
    assert config["policy_settings"] == {"lora": 8, "checkpointing": True, "base": "my models/a,b"}
    assert parse("train", ["recipe=one_gpu"])["policy_settings"]["openvla"]["lora"] == 32


def test_a_later_choice_keeps_the_keys_that_it_has():
    algorithm = parse("train", ["recipe=quickstart_ppo,quickstart"])["algorithm"]
    assert (algorithm["groups"], algorithm["temperature"]) == (6, 0.7)
    assert "gamma" not in algorithm


def test_an_earlier_runs_config_gives_all_but_its_folder_and_its_parts_defaults(project):
    config = parse("train", [f"config={STORED / 'grpo' / 'config.yaml'}", "algorithm=ppo"])
    assert config["out"] is None
    assert config["env"]["tasks"] == ["libero_object/0"]
    assert (config["algorithm"]["clip_high"], config["algorithm"]["length_normalised"]) == (0.2, False)
    Path("runs/old").mkdir(parents=True)
    for record in ("out: runs/old\nworking_directory: .", "out: runs/old"):  # the second as version 0.1.0 wrote it
        Path("runs/old/config.yaml").write_text(record)
        Path("copy.yaml").write_text(record)
        assert parse("train", ["config=copy.yaml"])["out"] is None
        Path("copy.yaml").write_text(record.replace("old", "new"))
        assert parse("train", ["config=copy.yaml"])["out"] == "runs/new"
    Path("config.yaml").write_text("out: runs/mine")
    assert parse("train", ["config=config.yaml"])["out"] == "runs/mine"


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_builds(recipe):
    if recipe == "progress_benchmark":
        demos = parse("demos", [f"recipe={recipe}"])
        assert len(demos["env"]["tasks"]) * (demos["episodes"] + demos["mistakes"]) == 60
        return
    takes_a_model = recipe in ("arm", "vla_rl", "srpo", "vlac", "robo_dopamine")
    config = parse("train", [f"recipe={recipe}", *(["reward.model=truth"] if takes_a_model else [])])
    algorithm = builder(config["algorithm"], "algorithm")()
    others = {"quickstart_off_policy": "OffPolicy"}
    on_ppo = ("arm", "quickstart_flow", "quickstart_ppo", "robo_dopamine", "safevla", "suite", "vla_rl", "vlac")
    assert type(algorithm).__name__ == (others.get(recipe) or ("PPO" if recipe in on_ppo else "GRPO"))
    assert callable(builder(config["reward"], "reward")())
    assert ("curriculum" in config) == (recipe in ("suite", "vla_rl"))


_BILLION_LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(10))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"env: {shift: [0.1,", "line 1"),
        (b"seed: 1\nseed: 2", "line 2: seed is given twice"),
        (b"- seed", "no `key: value` lines"),
        (b"seed:\n" + b"- " * 600, "too deeply"),
        (b"env: &env {shift: *env}", "contains itself"),
        (_BILLION_LAUGHS.encode(), "too many values"),
        (b"seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        (b"policy: d\xe9mos", "not text in UTF-8"),
        (b"recipe: bad.yaml", "names itself"),
        (b"algorithm: {gropus: 3}", "In bad.yaml: Unknown key 'algorithm.gropus'. Did you mean algorithm.groups"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_the_cause(project, content, message):
    Path("bad.yaml").write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)) as refusal:
        parse("train", ["config=bad.yaml"])
    assert "bad.yaml" in str(refusal.value)
