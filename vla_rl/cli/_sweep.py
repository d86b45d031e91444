"""`-m`: run a command once for each combination of values, in Hydra's grammar for sweeps."""

import gc
import itertools
import math
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from vla_rl._distributed import collective
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import explain, read_json
from vla_rl.cli._commands import Command
from vla_rl.cli._config import prepare
from vla_rl.cli._folder import new_folder_name
from vla_rl.cli._keys import exists, is_text
from vla_rl.cli._launch import launch
from vla_rl.cli._layers import flatten, last_value, recipe_names, user_layers
from vla_rl.cli._parts import Config
from vla_rl.cli._words import parse_override, split_names, split_words

MAX_JOBS = 1000
_INPUT_KEYS = (
    *("policy", "compare", "curation", "steering", "model.source", "reward.model.source"),
    *("data", "data.path", "demos", "demos.path"),
)


class _Planned(NamedTuple):
    swept: list[str]  # the words that tell it from the other jobs
    config: Config


def sweep(command: Command, words: Sequence[str]) -> int:
    """Check every job, run them one after another in `out`/0, `out`/1 and so on, and sum them up."""
    if "out" not in command.defaults:
        raise UserError(f"`vla-rl {command.name}` runs until it is stopped, so it cannot be swept. Leave out -m.")
    texts = split_words(command.name, words)
    options = {key: _options(command, key, text) for key, text in texts.items()}
    options = collective.gather(options)[0]  # `shuffle` orders them anew on each rank
    if math.prod(map(len, options.values())) > MAX_JOBS:
        raise UserError(f"This sweep has over {MAX_JOBS} jobs. Give fewer values.")
    combinations = list(itertools.product(*([f"{key}={text}" for text in each] for key, each in options.items())))

    layers = user_layers(command.name, combinations[0], command.name_lists)
    resume = last_value(layers, "resume", False) is True
    out = last_value(layers, "out", None)
    if resume and not (out and isinstance(out, str)):
        raise UserError("resume=true needs out=, the folder of the sweep.")
    root = Path(os.path.expanduser(str(out or collective.gather(new_folder_name(f"{command.name} sweep"))[0])))
    if not resume:
        check_unused(root)
    elif not any(root.glob(f"*/{CONFIG}")):
        check_unused(root, "0")  # it may have been killed as its first job began

    jobs = []
    for number, combination in enumerate(combinations):
        swept = [word for word in combination if len(options[word.partition("=")[0]]) > 1]
        folder = root / str(number)
        not_begun = ["resume=false"] if resume and not (folder / CONFIG).exists() else []
        try:
            config = prepare(command.name, [*combination, f"out={folder}", *not_begun])
            _check_inputs_exist(config)
        except UserError as error:
            raise UserError(f"In job {number} ({shlex.join(swept)}): {error}") from None
        jobs.append(_Planned(swept, config))

    outcomes = []
    for number, job in enumerate(jobs):
        say(f"\nJob {number} of 0 to {len(jobs) - 1}: {shlex.join(job.swept)}")
        outcomes.append(_run(command, job))
        gc.collect()  # a policy holds reference cycles, and its memory is needed for the next
    _summarise(root, command, outcomes)
    return max(outcome["status"] for outcome in outcomes)


def _options(command: Command, key: str, text: str) -> list[str]:
    """The text of each value that the key takes in turn."""
    if key == "out" or (is_text(key) and exists(text)):
        return [text]
    if is_text(key) and not re.match(r"\[|(choice|range|glob|sort|shuffle|tag)\(", text):
        is_quoted = re.fullmatch(r""""[^"]*"|'[^']*'""", text)
        return [text] if is_quoted or "," not in text else split_names(text) or [text]
    try:
        override = parse_override(key, text)
    except UserError:
        return [text]  # a list of paths that Hydra cannot read, or a mistake that the job's check names
    if not override.is_sweep_override():
        return [text]
    if override.is_interval_sweep():
        raise UserError(f"{key}={text} has no end of values. Use range(START,STOP,STEP), or list them.")
    if text.startswith("glob("):
        options = override.value().filter(_choices(command, key))
    else:
        options = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    if is_text(key):  # it is taken as it is, so Hydra's escapes must go
        options = [re.sub(r"\\(.)", r"\1", option) for option in options]
    if not options:
        raise UserError(f"{key}={text} gives no value. List the values, as in {key}=a,b.")
    return options


def _choices(command: Command, key: str) -> list[str]:
    if key == "recipe":
        return recipe_names()
    return [name for group in command.groups if group.name == key for name in group.by_name]


def _check_inputs_exist(config: Config) -> None:
    """A job finds a wrong path only when its turn comes, which may be hours away."""
    values = flatten(config)
    if values.get("resume"):
        return
    for key in _INPUT_KEYS:
        value = values.get(key)
        for path in value if isinstance(value, list) else [value]:
            if not isinstance(path, str) or "/" not in path or "://" in path or exists(path):
                continue
            may_be_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.@-]+", path) and not exists(os.path.dirname(path))
            if not may_be_hub_id:
                raise UserError(f"There is nothing at {path}. Check {key}=.")


def _run(command: Command, job: _Planned) -> dict[str, Any]:
    outcome = {"words": job.swept, "out": job.config["out"], "status": 2, "error": None, "score": None}
    try:
        outcome["status"] = launch(command, job.config)
    except (UserError, OSError) as error:
        if ranks.size() > 1:  # the other ranks may still be inside this job
            raise
        outcome["error"] = str(explain(error) if isinstance(error, OSError) else error)
        say(f"Error: {outcome['error']}")
        return outcome
    with suppress(UserError):  # only the first rank is sure to see the result
        result = read_json(Path(job.config["out"]) / "result.json", "")
        score = result.get("after", result)
        if score.keys() >= {"successes", "episodes", "rate", "interval"}:
            outcome["score"] = {key: score[key] for key in ("successes", "episodes", "rate", "interval")}
    return outcome


def _summarise(root: Path, command: Command, outcomes: list[dict[str, Any]]) -> None:
    from vla_rl._support.stats import describe  # it imports scipy

    write_result(root, "sweep", {"swept": command.name, "jobs": outcomes})
    say("")
    for outcome in outcomes:
        if outcome["status"]:
            verdict = f"failed. {outcome['error'] or ''}"
        else:
            verdict = describe(outcome["score"]) if outcome["score"] else "done"
        say(f"{outcome['out']}  {shlex.join(outcome['words'])}: {verdict}")
