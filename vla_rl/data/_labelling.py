"""Give each row of a table of labels to the episode that it names."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from vla_rl._support.errors import UserError
from vla_rl.data._decode import VIDEO_SUFFIXES
from vla_rl.data._labels import Label
from vla_rl.data._names import BAG_SUFFIXES, HDF5_SUFFIXES, episode_name, natural
from vla_rl.data._recording import Broken, Recording


def path_key(name: str) -> str:
    """Return a path in a form that compares equal across systems, without an episode's suffix."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").casefold())
    return str(path.with_suffix("") if path.suffix in VIDEO_SUFFIXES + HDF5_SUFFIXES + BAG_SUFFIXES else path)


def label_episodes(root: Path, episodes: dict[Path, Recording], labels: list[Label]) -> list[Recording]:
    """Return the episodes, labelled and in order. A label only ever chooses among the files that were found."""
    by_name = defaultdict(list)
    for path in episodes:
        by_name[path_key(path.name)].append(path)

    labels_of = defaultdict(list)
    for label in labels:
        path = label.folder / label.video
        if path not in episodes:
            found = _candidates(label, by_name[path_key(label.video).rpartition("/")[2]])
            if len(found) > 1:
                names = " or ".join(episode_name(root, candidate) for candidate in found[:2])
                raise UserError(f"{label.where}: {label.video} could be {names}. Give its folder and suffix.")
            if found:
                path = found[0]
            else:
                name = episode_name(root, path) if path.is_relative_to(root) else label.video
                episodes[path] = Broken(name, f"{label.where} names {label.video}, which is not in the folder.")
        labels_of[path].append(label)

    for path, own in labels_of.items():
        apply_labels(own, episodes[path])
    return sorted(episodes.values(), key=lambda episode: natural(episode.name))


def apply_labels(labels: list[Label], episode: Recording) -> None:
    """Set the episode's instruction and outcome from its labels, which must agree."""
    instructions = {label.instruction: label for label in labels if label.instruction}
    outcomes = {label.success: label for label in labels if label.success is not None}
    _check_agreement(list(instructions.values()), f"instruction of {episode.name}")
    _check_agreement(list(outcomes.values()), f"success of {episode.name}")
    if instructions:
        (episode.instruction,) = instructions
    if outcomes:
        (episode.success,) = outcomes


def _check_agreement(distinct: list[Label], subject: str) -> None:
    if len(distinct) > 1:
        raise UserError(f"{distinct[0].where} and {distinct[1].where} differ on the {subject}. Delete one.")


def _candidates(label: Label, namesakes: list[Path]) -> list[Path]:
    """Return which of the episodes with the label's file name it may mean.

    A label may leave out folders, or keep those of the machine on which it was written.
    """
    written = path_key(label.video)
    keys = {
        path: path_key(path.relative_to(label.folder).as_posix())
        for path in namesakes
        if path.is_relative_to(label.folder)
    }
    exact = [path for path, key in keys.items() if key == written]
    if exact:
        return exact
    starts_above = re.match("/|[a-z]:/", written) or written.startswith(f"{path_key(label.folder.name)}/")
    return [
        path
        for path, key in keys.items()
        if key.endswith(f"/{written}") or (starts_above and written.endswith(f"/{key}"))
    ]
