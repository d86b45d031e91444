"""The episodes of an RLDS data set. Each is one record in one of the split's files, which are called shards."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError, check_choice
from vla_rl._support.files import read_json
from vla_rl.data._names import clean, order_cameras
from vla_rl.data._outcomes import SUCCESS_NAMES, Flags, is_binary
from vla_rl.data._recording import Broken, Recording, reading, switched_gripper
from vla_rl.data._rlds.features import STEPS, Feature, read_features
from vla_rl.data._rlds.records import Example, Record, find_records, read_example

_SHARD = re.compile(r"[^.-]+-(?P<split>.+)\.tfrecord-(?P<number>[0-9]+)(?:-of-(?P<total>[0-9]+))?")
_USUAL_COLUMNS = {"action": ("action", "actions"), "state": ("observation/state", "observation/proprio")}
_INSTRUCTIONS = ("language_instruction", "natural_language_instruction", "instruction")  # the first that is not blank


class _Summary(NamedTuple):
    length: int
    instruction: str
    success: bool | None


def read_rlds(folder: Path, split: str | None) -> list[Recording]:
    """Return the episodes of a split, in the order of the files. Only the records' headers are read here."""
    schema = _Schema(read_features(folder / "features.json"))
    splits: dict[str, list[re.Match]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        shard = _SHARD.fullmatch(path.name)
        if shard:
            splits[shard["split"]].append(shard)
    split = _choose_split(folder, list(splits), split)

    episodes: list[Recording] = []
    for shard in splits[split]:
        episodes += _read_shard(folder / shard.string, f"{split}-{shard['number']}", schema)
    total = max(int(shard["total"] or 0) for shard in splits[split])
    listed = _listed_episodes(folder, split)
    if len(splits[split]) < total:
        cause = f"{folder} has only {len(splits[split])} of the {total} files of the split {split}. Copy the rest."
        say(f"Warning: {cause}")
        episodes.append(Broken(f"{split}-missing", cause))
    elif len(episodes) < listed:
        say(f"Warning: dataset_info.json counts {listed} episodes of {split}, and {folder} holds {len(episodes)}.")
    return episodes


def _choose_split(folder: Path, splits: list[str], asked: str | None) -> str:
    if not splits:
        raise UserError(f"{folder} has no files named as NAME-train.tfrecord-00000-of-00001. Only TFRecord is read.")
    if asked is not None:
        check_choice("split", asked, splits)
        return asked
    if "train" in splits:
        return "train"
    if len(splits) > 1:
        raise UserError(f"{folder} has no split named train. Choose with data.split= from: {', '.join(splits)}.")
    return splits[0]


def _listed_episodes(folder: Path, split: str) -> int:
    """The count only serves a warning, so a file that cannot be read gives 0."""
    with suppress(UserError, LookupError, TypeError, ValueError):
        splits = read_json(folder / "dataset_info.json", "")["splits"]
        return sum(int(count) for entry in splits if entry["name"] == split for count in entry["shardLengths"])
    return 0


def _read_shard(path: Path, prefix: str, schema: "_Schema") -> list[Recording]:
    episodes: list[Recording] = []
    try:
        with reading(path.name):
            for record in find_records(path):
                episodes.append(_Episode(f"{prefix}/{len(episodes)}", record, schema))
    except Unusable as error:
        episodes.append(Broken(f"{prefix}/{len(episodes)}", str(error)))
    return episodes


class _Schema:
    """A data set's features, by what they are for. Names leave out `steps/`, and cameras' also `observation/`."""

    def __init__(self, features: list[Feature]) -> None:
        of_steps = {feature.key.removeprefix(STEPS): feature for feature in features if feature.key.startswith(STEPS)}
        self.counted = next(iter(of_steps.values()))  # its rows are the episode's
        self.cameras = {name.removeprefix("observation/"): each for name, each in of_steps.items() if each.is_picture}
        self.columns = {name: feature for name, feature in of_steps.items() if feature.is_numbers}
        self.columns |= {each.key: each for each in features if each.is_numbers and not each.key.startswith(STEPS)}
        self.instructions = [
            feature
            for name in _INSTRUCTIONS
            for feature in features
            if feature.key.rpartition("/")[2] == name and feature.dtype in ("string", "int32")
        ]
        self.flags = Flags([name for name in self.columns if name.rpartition("/")[2] in SUCCESS_NAMES])


class _Episode(Recording):
    def __init__(self, name: str, record: Record, schema: _Schema) -> None:
        self.name = name
        self._record = record
        self._schema = schema

    @cached_property
    def cameras(self) -> tuple[str, ...]:  # type: ignore[override]
        return order_cameras(camera for camera in self._schema.cameras if self._has_camera(camera))

    @property
    def instruction(self) -> str:  # type: ignore[override]
        return self._summary.instruction

    @property
    def success(self) -> bool | None:  # type: ignore[override]
        return self._summary.success

    @cached_property
    def _summary(self) -> _Summary:
        """All that is asked of every episode, from one reading of its record."""
        try:
            with reading(self.name):
                length = self._schema.counted.count(self._example())
                return _Summary(length, next(filter(None, self._texts()), ""), self._outcome())
        except Unusable:
            return _Summary(0, "", None)

    def _example(self) -> Example:
        return read_example(self._record)

    def _has_camera(self, camera: str) -> bool:
        """BridgeData fills in black images for a camera that an episode lacks. Its flags deny real ones too."""
        with suppress(Unusable), reading(self.name):
            flag = self._numbers(f"episode_metadata/has_{camera}")
            return flag is None or bool(flag.any() or self._schema.cameras[camera].picture(self._example(), 0).any())
        return True

    def _texts(self) -> list[str]:
        """Return the instruction of each step, or one for them all, or none."""
        for feature in self._schema.instructions:
            stored = feature.texts(self._example())
            cleaned = {text: clean(text) for text in set(stored)}
            if any(cleaned.values()):
                return [cleaned[text] for text in stored]
        return []

    def _outcome(self) -> bool | None:
        """Converters fill in rewards of 0, so those do not mean failure."""
        flags = self._schema.flags
        if flags.columns:
            stated = {name: self._numbers(name) for name in flags.columns}
            return flags.agreed(self.name, {name: bool(row.any()) for name, row in stated.items() if is_binary(row)})
        rewards = self._numbers("reward")
        return True if is_binary(rewards) and rewards[-1].all() else None

    def _count(self) -> int:
        return self._summary.length or self._schema.counted.count(self._example())  # the second gives the cause

    def _read(self, camera: str, indices: list[int], size: int | None) -> Iterator[np.ndarray]:
        example = self._example()
        feature = self._schema.cameras[camera]
        if feature.count(example) != self.length:
            raise Unusable(f"{self.name} has {feature.count(example)} images from {camera} for {self.length} steps.")
        return (feature.picture(example, index) for index in indices)

    def _column_names(self) -> Sequence[str]:
        return list(self._schema.columns)

    def _column(self, name: str) -> np.ndarray | None:
        if name == "gripper":
            return switched_gripper(self._column("action"))
        name = next((usual for usual in _USUAL_COLUMNS.get(name, ()) if usual in self._schema.columns), name)
        values = self._numbers(name)
        if values is None or self._schema.columns[name].key.startswith(STEPS):
            return values
        return values.repeat(self.length, axis=0)

    def _numbers(self, name: str) -> np.ndarray | None:
        feature = self._schema.columns.get(name)
        return feature.numbers(self._example()) if feature else None

    def _instructions(self) -> np.ndarray:
        texts = self._texts()
        if len(texts) != self.length:
            return super()._instructions()
        return np.array([text or self.instruction for text in texts], object)
