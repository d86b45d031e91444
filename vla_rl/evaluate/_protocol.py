"""Which starts are scored, and the record of how."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._settings.evaluate import EvalSettings
from vla_rl._settings.fields import checked
from vla_rl._support.errors import UserError
from vla_rl.protocols import Env
from vla_rl.sim.tasks import get_protocol
from vla_rl.types import RESERVED_PLACEMENTS, TEST_PLACEMENTS, Episode, EpisodeSpec


@checked(EvalSettings)
def evaluation_specs(env: Env | EnvAdapter, starts: str, episodes: int | None, seed: int = 0) -> list[EpisodeSpec]:
    """Return `episodes` specs for each task, on its official starts or on the reserved placements."""
    adapted = adapt_env(env)
    protocol = get_protocol(adapted.simulator["protocol"] or "openvla")  # others take only its number of episodes
    counts = [count for count in adapted.start_counts if count and starts == "official"]
    if episodes is None:
        episodes = min([protocol.episodes, *counts])
    if counts and episodes > min(counts):
        raise UserError(f"A task has {min(counts)} official starts, not {episodes}. For more, use starts=reserved.")

    def spec(task: int, number: int) -> EpisodeSpec:
        noise_seed = int(np.random.default_rng([seed, number]).integers(2**62))
        if starts == "reserved":
            return EpisodeSpec(task, noise_seed, placement=RESERVED_PLACEMENTS + number)
        if not adapted.has_official_starts[task]:
            return EpisodeSpec(task, noise_seed, placement=TEST_PLACEMENTS + number)
        draw = number if protocol.draw_advances else 0
        scene_seed = protocol.first_seed + (number if protocol.seed_advances else 0)
        return EpisodeSpec(task, noise_seed, start=number, draw=draw, scene_seed=scene_seed)

    return [spec(task, number) for task in range(len(adapted.tasks)) for number in range(episodes)]


def protocol_record(
    env: Env | EnvAdapter, specs: Sequence[EpisodeSpec], episodes: Sequence[Episode], starts: str, greedy: bool
) -> dict[str, Any]:
    """Return all that a reader needs to judge a score, and whether it may be called a LIBERO score."""
    adapted = adapt_env(env)
    per_task = len(specs) // len(adapted.tasks)
    record = {
        **adapted.simulator,
        **adapted.scene,
        "starts": starts,
        "episodes_per_task": per_task,
        "step_limits": dict(zip(adapted.scene["tasks"], adapted.step_limits, strict=True)),
        "executed_horizon": max(episode.actions.shape[1] for episode in episodes),
        "decoding": "greedy" if greedy else "sampled",
    }
    if not adapted.is_libero:
        summary = f"Seeds of {adapted.task_names[0]} that training never uses. An episode ends at its first success."
        return {"summary": summary, "libero_score": False} | record

    departures = _departures(adapted, starts)
    if departures:
        summary = f"Not a LIBERO score: {'; '.join(departures)}."
    else:
        summary = f"Official starts 0 to {per_task - 1}, {record['protocol']} protocol."
    if record["tier"] != "exact":
        summary += " It is from the current MuJoCo tier: take final scores on the exact one."
    protocol = get_protocol(record["protocol"])
    return {
        "summary": summary,
        "libero_score": not departures,
        "seed": f"{protocol.first_seed} + k" if protocol.seed_advances else str(protocol.first_seed),
        "draw": "k" if protocol.draw_advances else "0",
    } | record


def _departures(env: EnvAdapter, starts: str) -> list[str]:
    """Return each way in which this scene is not the benchmark's."""
    protocol = get_protocol(env.simulator["protocol"])
    applies = {
        "objects shifted": env.scene["shift"] is not None,
        f"perturbed {', '.join(env.scene['perturb'])}": bool(env.scene["perturb"]),
        "reserved placements": starts == "reserved",
        "a custom task": not all(task.suite for task in env.tasks),
        "another benchmark's tasks": any(task.suite != task.libero_suite for task in env.tasks),
        "another step limit": env.step_limits != [protocol.step_limit(task) for task in env.tasks],
    }
    return [departure for departure in applies if applies[departure]]
