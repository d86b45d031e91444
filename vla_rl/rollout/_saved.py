"""Episodes as plain data: in a run's journal, or on their way to another rank."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from vla_rl._output.journal import Journal
from vla_rl.types import Episode, EpisodeSpec


class SavedEpisodes:
    """The episodes that one actor has played in one scene. `name` tells them from others in the journal."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal = journal
        self._name = name

    def save(self, episode: Episode) -> None:
        """Store an episode, in place of any from the same spec."""
        self._journal.save(self.key(episode.spec), episode_to_data(episode))

    def load(self, specs: Iterable[EpisodeSpec]) -> dict[EpisodeSpec, Episode]:
        """Return those of these episodes that have been saved, as `collect` takes them."""
        saved = [spec for spec in specs if self.key(spec) in self._journal]
        return {spec: episode_from_data(self._journal.load(self.key(spec))) for spec in saved}

    def key(self, spec: EpisodeSpec) -> str:
        """Return an episode's key in the journal."""
        numbers = [value for name, value in vars(spec).items() if name != "snapshot"]
        return "-".join(map(str, [self._name, *numbers]))


def episode_to_data(episode: Episode) -> dict[str, Any]:
    """Return an episode as plain values and arrays."""
    return vars(episode) | {"spec": asdict(episode.spec)}


def episode_from_data(fields: dict[str, Any]) -> Episode:
    """Undo `episode_to_data`."""
    values: dict[str, Any] = fields | {"spec": EpisodeSpec(**fields["spec"])}
    return Episode(**values)
