"""Score an actor under a published protocol."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_choice, check_count, check_flag
from vla_rl._support.stats import describe, describe_difference, paired, tally
from vla_rl.evaluate._films import Env, add_video, outcome
from vla_rl.evaluate._spread import everyones, play_share
from vla_rl.protocols import Actor
from vla_rl.rollout import check_fit
from vla_rl.sim._starts import PERTURBATIONS
from vla_rl.sim.gym import GymEnv
from vla_rl.sim.tasks import OFFICIAL_STARTS, get_protocol
from vla_rl.types import RESERVED_PLACEMENTS, TEST_PLACEMENTS, Episode, EpisodeSpec

MakeEnv = Callable[..., Any]  # gives an `Env`


def evaluate(
    policy: Actor,
    make_env: MakeEnv,
    out: str | os.PathLike,
    *,
    episodes: int | None = None,
    starts: str = "official",
    greedy: bool = True,
    seed: int = 0,
    compare: Actor | None = None,
    robustness: bool = False,
    labels: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Write result.json and report.html into `out`, and return the result. `episodes` is for each task.

    `make_env` takes overrides of the environment's arguments, as `functools.partial(LiberoEnv, ...)` does.
    `labels` are stored in the result as they are.
    """
    out = Path(out)
    check_unused(out, CONFIG)
    check_count("seed", seed, 0)
    for name, flag in (("greedy", greedy), ("robustness", robustness)):
        check_flag(name, flag)
    report, films = Report("Evaluation"), Report("")
    with closing(make_env()) as env:
        specs = evaluation_specs(env, starts, episodes, seed)
        check_fit(env, compare or policy)
        if robustness and isinstance(env, GymEnv):
            raise UserError("Only LIBERO's scenes can be perturbed. Leave out robustness.")
        own = play(env, policy, specs, "Evaluating", greedy)
        other = play(env, compare, specs, "Comparing", greedy) if compare else None
        for success in (True, False):
            for episode in [episode for episode in own if episode.success == success][:1]:
                add_video(films, env, episode.spec, episode.executed, f"The first episode that {outcome(episode)}")
    result = (labels or {}) | summarise(own) | {"protocol": protocol_record(env, specs, own, starts, greedy)}
    result["protocol"]["decoding"] = getattr(policy, "decoding", result["protocol"]["decoding"])
    report.paragraph(f"{describe(result)}. {result['protocol']['summary']}")
    say(f"Success: {describe(result)}. {result['protocol']['summary']}")
    rows = [[name, score["instruction"], describe(score)] for name, score in result["tasks"].items()]
    if other:
        rival = result["compared"] = summarise(other) | {"paired": paired(_successes(own), _successes(other))}
        line = f"The other policy: {describe(rival)}. This one differs by {describe_difference(rival['paired'])}."
        say(line)
        report.paragraph(line)
        rows = [[*row, describe(rival["tasks"][row[0]])] for row in rows]
    if verdict := _against_published(policy, result):
        say(verdict)
        report.paragraph(verdict)
    report.table(["Task", "Instruction", "Success", *["The other policy"] * bool(other)], rows)
    if robustness:
        result["robustness"] = _robustness(policy, make_env, env.scene["perturb"], specs, own, greedy, report)

    report.append("Episodes", films)
    report.details("Protocol", result["protocol"])
    report.write(out)
    with closing(Tracker(out)) as tracker:
        for index, episode in enumerate(own):
            tracker.log(
                {
                    "success": int(episode.success),
                    "steps": int(episode.steps.sum()),
                    "cost": float(episode.costs.sum()),
                },
                index,
            )
    return write_result(out, "eval", result)


def evaluation_specs(env: Env, starts: str, episodes: int | None, seed: int = 0) -> list[EpisodeSpec]:
    check_choice("set of starts", starts, ("official", "reserved"))
    protocol = get_protocol(env.simulator["protocol"] or "openvla")  # other simulators take only its number of episodes
    episodes = protocol.episodes if episodes is None else episodes
    check_count("episodes", episodes, 1, 100_000)
    if starts == "official" and episodes > OFFICIAL_STARTS and any(task.suite for task in env.tasks):
        raise UserError(f"A task has {OFFICIAL_STARTS} official starts, not {episodes}. For more, use starts=reserved.")

    def spec(task: int, k: int) -> EpisodeSpec:
        noise = int(np.random.default_rng([seed, k]).integers(2**62))
        if starts == "reserved" or not env.tasks[task].suite:
            return EpisodeSpec(
                task, noise, placement=k + (RESERVED_PLACEMENTS if starts == "reserved" else TEST_PLACEMENTS)
            )
        return EpisodeSpec(
            task,
            noise,
            start=k,
            draw=k * protocol.draw_advances,
            scene_seed=protocol.first_seed + k * protocol.seed_advances,
        )

    return [spec(task, k) for task in range(len(env.tasks)) for k in range(episodes)]


def play(env: Env, actor: Actor, specs: Sequence[EpisodeSpec], label: str, greedy: bool = True) -> list[Episode]:
    episodes = list(everyones(play_share(env, actor, specs, label, greedy=greedy)).values())
    if diverged := sum(episode.diverged for episode in episodes):
        say(f"Warning: the simulation diverged in {diverged} of {len(episodes)} episodes. They count as failures.")
    return episodes


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    def score(part: Sequence[Episode]) -> dict[str, Any]:
        return tally(_successes(part)) | {
            "diverged": sum(episode.diverged for episode in part),
            "mean_progress": float(np.mean([episode.progress.max() for episode in part])),
            "mean_cost": float(np.mean([episode.costs.sum() for episode in part])),
        }

    tasks = {}
    for name in dict.fromkeys(episode.task for episode in episodes):
        part = [episode for episode in episodes if episode.task == name]
        tasks[name] = (
            {"instruction": part[0].instruction} | score(part) | {"outcomes": list(map(int, _successes(part)))}
        )
    return score(episodes) | {"tasks": tasks}


def protocol_record(
    env: Env, specs: Sequence[EpisodeSpec], episodes: Sequence[Episode], starts: str, greedy: bool
) -> dict[str, Any]:
    """All that a reader needs to judge a score, and whether it may be called a LIBERO score."""
    name, each = env.simulator["protocol"], len(specs) // len(env.tasks)
    record = env.simulator | env.scene | {"starts": starts, "episodes_per_task": each}
    record["step_limits"] = dict(zip(env.scene["tasks"], env.step_limits, strict=True))
    record["executed_horizon"] = max(episode.actions.shape[1] for episode in episodes)
    record["decoding"] = "greedy" if greedy else "sampled"
    if name is None:
        summary = f"Seeds of {env.tasks[0].name} that training never uses. An episode ends at its first success."
        return {"summary": summary, "libero_score": False} | record
    protocol = get_protocol(name)
    departures = {
        "objects shifted": env.scene["shift"] is not None,
        f"perturbed {', '.join(env.scene['perturb'])}": bool(env.scene["perturb"]),
        "reserved placements": starts == "reserved",
        "a custom task": not all(task.suite for task in env.tasks),
        "another step limit": env.step_limits != [protocol.step_limit(task) for task in env.tasks],
    }
    changes = [text for text, applies in departures.items() if applies]
    summary = (
        f"Not a LIBERO score: {'; '.join(changes)}."
        if changes
        else f"Official starts 0 to {each - 1}, {name} protocol."
    )
    if record["tier"] != "exact":
        summary += " It is from the current MuJoCo tier: take final scores on the exact one."
    return {
        "summary": summary,
        "libero_score": not changes,
        "seed": f"{protocol.first_seed}{' + k' * protocol.seed_advances}",
        "draw": "k" if protocol.draw_advances else "0",
    } | record


def _against_published(policy: Actor, result: dict[str, Any]) -> str | None:
    """Add the authors' score to the result, if this is one of their checkpoints, untouched, on a whole suite."""
    suites = {name.partition("/")[0] for name in result["tasks"]}
    name, protocol = getattr(policy, "released_as", None), result["protocol"]
    if not name or len(suites) > 1 or len(result["tasks"]) != 10 or not protocol["libero_score"]:
        return None
    table = json.loads(files("vla_rl.assets").joinpath("published_scores.json").read_text())
    entries = [entry for key, entry in table.items() if key.lower().endswith(f"/{name.lower()}")]
    if not entries or (percent := entries[0]["percent"].get(suites.pop())) is None:
        return None
    source, theirs, (low, high) = entries[0]["source"], entries[0]["protocol"], result["interval"]
    result["published"] = {"rate": percent / 100, "source": source, "protocol": theirs}
    verdict = "inside" if low <= percent / 100 <= high else "outside"
    hint = "" if theirs == protocol["protocol"] else f" It was measured under env.protocol={theirs}."
    return f"Published: {percent}% ({source}), which is {verdict} this interval.{hint}"


def _robustness(
    policy: Actor,
    make_env: MakeEnv,
    usual: list[str],
    specs: list[EpisodeSpec],
    plain: list[Episode],
    greedy: bool,
    report: Report,
) -> dict[str, Any]:
    """Each perturbation in turn, on the same starts."""
    table = {}
    for kind in (kind for kind in PERTURBATIONS if kind not in usual):
        with closing(make_env(perturb=[*usual, kind])) as env:
            outcomes = _successes(play(env, policy, specs, f"Perturbing {kind}", greedy))
        table[kind] = tally(outcomes) | {"paired": paired(outcomes, _successes(plain))}
        say(f"  {kind:12} {describe(table[kind])}")
    report.heading("Robustness")
    rows = [[kind, describe(score), describe_difference(score["paired"])] for kind, score in table.items()]
    report.table(["Perturbation", "Success", "Change"], rows)
    return table


def _successes(episodes: Sequence[Episode]) -> list[bool]:
    return [episode.success for episode in episodes]
