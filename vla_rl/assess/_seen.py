"""What a result says of episodes and tasks that its model was fitted on. Scores on those flatter it."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Sighting(NamedTuple):
    """Whether a model was fitted on an episode, and on its task. None where the model does not say."""

    instruction: str
    episode: bool | None
    task: bool | None


def count_seen(sightings: Iterable[Sighting]) -> dict[str, Any] | None:
    """Return the result's `seen`, or None for a model that does not say what it was fitted on."""
    known = [sighting for sighting in sightings if sighting.task is not None]
    if not known:
        return None
    tasks = {sighting.instruction: sighting.task for sighting in known}
    remembers_episodes = all(sighting.episode is not None for sighting in known)
    return {
        "episodes": sum(bool(sighting.episode) for sighting in known) if remembers_episodes else None,
        "of_episodes": len(known),
        "tasks": [instruction for instruction, seen in tasks.items() if seen],
        "new_tasks": [instruction for instruction, seen in tasks.items() if not seen],
    }


def describe_seen(seen: dict[str, Any] | None, subject: str = "The model") -> str:
    """Return `count_seen` as a sentence with a space before it, or nothing."""
    if seen is None:
        return ""
    tasks = f"{len(seen['tasks'])} of the {len(seen['tasks']) + len(seen['new_tasks'])} tasks"
    if seen["episodes"] is None:
        return f" {subject} was fitted on {tasks}, and has no record of its episodes: these may be among them."
    return f" {subject} was fitted on {seen['episodes']} of these {seen['of_episodes']} episodes, and on {tasks}."
