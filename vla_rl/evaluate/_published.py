"""A published checkpoint's score, beside its authors' own."""

import json
from importlib.resources import files
from typing import Any

from vla_rl._adapters.actor import actor_traits
from vla_rl.protocols import Actor

_TASKS_IN_A_SUITE = 10


def published_score(policy: Actor, result: dict[str, Any]) -> dict[str, Any] | None:
    """Return the authors' score, if `result` is of one of their checkpoints, untouched, on a whole suite."""
    name = actor_traits(policy).released_as
    suites = {task.partition("/")[0] for task in result["tasks"]}
    whole_suite = len(suites) == 1 and len(result["tasks"]) == _TASKS_IN_A_SUITE
    if not name or not whole_suite or not result["protocol"]["libero_score"]:
        return None
    (suite,) = suites
    table = json.loads(files("vla_rl.assets").joinpath("published_scores.json").read_text())
    for repository, entry in table.items():
        if repository.lower().endswith(f"/{name.lower()}") and suite in entry["percent"]:
            return {"rate": entry["percent"][suite] / 100, "source": entry["source"], "protocol": entry["protocol"]}
    return None


def describe_published(published: dict[str, Any], result: dict[str, Any]) -> str:
    """Say whether the authors' score lies in this result's interval."""
    low, high = result["interval"]
    where = "inside" if low <= published["rate"] <= high else "outside"
    line = f"Published: {published['rate']:.1%} ({published['source']}), which is {where} this interval."
    if published["protocol"] != result["protocol"]["protocol"]:
        line += f" It was measured under env.protocol={published['protocol']}."
    return line
