"""What an exported data set will have. LeRobot wants the same cameras and columns, at one size, in every episode."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vla_rl._support.errors import Unusable, UserError
from vla_rl.data import Conventions, Recording
from vla_rl.data_sets._episodes import evenly_spaced, most_common, read_numbers

_SAMPLE = 20  # episodes, of which the commonest shape is taken
_MAX_COLUMN_WIDTH = 256  # numbers a frame; anything wider is a picture or a point cloud
_FEATURES = {"action": "action", "state": "observation.state"}
_SAME_AS_FEATURES = ("action", "actions", "observation.state", "state")
_OWN_COLUMNS = ("executed_action", "disturbed", "progress", "human", "arm", "time", "gripper")  # vla-rl reads these
# lerobot gives a policy every feature whose name begins with "observation" or "action", so the others are set apart.
_OTHER_PREFIX = "original."
_DTYPES = {"b": "bool", "i": "int64", "u": "int64"}


@dataclass(frozen=True)
class Column:
    """A column that is carried over."""

    source: str  # its name in the data
    dtype: str
    width: int


@dataclass(frozen=True)
class Plan:
    """The features of the exported data set."""

    fps: int
    cameras: dict[str, tuple[int, int]]  # height and width, by the name in the data
    widths: dict[str, int]  # of "action" and "state", if there are any
    others: dict[str, Column]  # by their new names
    left_out: list[str]  # the names of columns that are not carried over
    conventions: Conventions | None


def make_plan(episodes: Sequence[Recording], fps: int | None) -> Plan:
    """Return what most of a sample of the episodes have."""
    sample = _sample(episodes)
    _check_one_meaning(sample)
    cameras = most_common(episode.cameras for episode in sample if episode.cameras) or ()
    if len({camera_name(camera) for camera in cameras}) < len(cameras):
        raise UserError(f"The cameras {', '.join(cameras)} would share a folder. Rename them with data.cameras.")
    sample = [episode for episode in sample if set(cameras) <= set(episode.cameras)]
    widths = most_common(_widths(episode) for episode in sample) or ()
    sample = [episode for episode in sample if _widths(episode) == widths]
    sizes = {camera: most_common(_size(episode, camera) for episode in sample) or (0, 0) for camera in cameras}
    others, left_out = _other_columns(sample)
    return Plan(fps or _own_fps(sample), sizes, dict(widths), others, left_out, _shared_conventions(sample))


def read_columns(episode: Recording, plan: Plan) -> dict[str, np.ndarray]:
    """Return an episode's numbers under their new names, or refuse one that does not fit the plan."""
    numbers = read_numbers(episode)
    for name in _FEATURES:
        width = numbers[name].shape[1] if name in numbers else 0
        if width != plan.widths.get(name, 0):
            raise Unusable(f"{episode.name} has {name}s of {width} numbers, not {plan.widths.get(name, 0)}.")
    if _meaning(episode.conventions) != _meaning(plan.conventions):
        raise Unusable(f"{episode.name} has other actions or another framing than most episodes.")
    columns = {_FEATURES[name]: values for name, values in numbers.items()}
    for name, column in plan.others.items():
        values = episode.column(column.source)
        if values is None or values.size != episode.length * column.width:
            raise Unusable(f"{episode.name} has no {column.source} of {column.width} numbers, as the others have.")
        columns[name] = values.reshape(episode.length, -1).astype(column.dtype)
    # LeRobot stores a feature of one number as a scalar.
    return {name: values[:, 0] if values.shape[1] == 1 else values for name, values in columns.items()}


def camera_name(camera: str) -> str:
    """Return a camera's name as it can stand in a feature's name, and so in a folder's."""
    return re.sub(r"[^\w.-]", "_", camera)


def _sample(episodes: Sequence[Recording]) -> list[Recording]:
    """Return some readable episodes, from all over the data."""
    sample = []
    causes = []
    for index in dict.fromkeys([*evenly_spaced(len(episodes), _SAMPLE), *range(len(episodes))]):
        episode = episodes[index]
        try:
            read_numbers(episode)
            for camera in episode.cameras:
                episode.frames(camera, [0])
            sample.append(episode)
        except Unusable as error:
            causes.append(str(error))
        if len(sample) == _SAMPLE:
            break
    if not sample:
        raise UserError(f"No episode can be read. {causes[0]}")
    return sample


def _check_one_meaning(sample: Sequence[Recording]) -> None:
    for episode in sample:
        if _meaning(episode.conventions) != _meaning(sample[0].conventions):
            raise UserError(
                f"{sample[0].name} and {episode.name} differ in what their actions mean, or in their framing. "
                "Export their data sets one at a time, or declare the same data.actions for each."
            )


def _meaning(conventions: Conventions | None) -> object:
    if conventions is None:
        return None
    framing = conventions.framing
    return conventions.action_spec, (framing.fit, framing.crop, framing.turn) if framing else None


def _shared_conventions(sample: Sequence[Recording]) -> Conventions | None:
    """The scene is kept only if all have the same."""
    first = sample[0].conventions
    if first is None:
        return None
    is_one_scene = all(episode.conventions and episode.conventions.scene == first.scene for episode in sample)
    framing = first.framing and first.framing.renamed({camera_name(camera): camera for camera in sample[0].cameras})
    return Conventions(first.action_spec, scene=first.scene if is_one_scene else {}, framing=framing)


def _own_fps(sample: Sequence[Recording]) -> int:
    conventions = sample[0].conventions
    fps = conventions.action_spec.rate_hz if conventions else most_common(each.fps for each in sample if each.fps)
    if not fps:
        raise UserError("The data do not state how many frames they have a second, and LeRobot needs that. Give fps=.")
    return max(round(fps), 1)


def _widths(episode: Recording) -> tuple[tuple[str, int], ...]:
    return tuple((name, values.shape[1]) for name, values in read_numbers(episode).items())


def _size(episode: Recording, camera: str) -> tuple[int, int]:
    height, width = episode.frames(camera, [0]).shape[1:3]
    return height, width


def _other_columns(sample: Sequence[Recording]) -> tuple[dict[str, Column], list[str]]:
    """Return the columns that all of the sample have alike, by their new names, and the names of the rest."""
    stored = dict.fromkeys(name for episode in sample for name in episode.columns if name not in _SAME_AS_FEATURES)
    # An earlier export's `original.timestamp` comes before its own `timestamp`, which would take the same name.
    sources = sorted(stored | {"gripper": None}, key=lambda name: not name.startswith(_OTHER_PREFIX))
    others: dict[str, Column] = {}
    left_out = []
    for source in sources:
        column, *alternatives = {_column(episode, source) for episode in sample}
        is_renamed = source not in _OWN_COLUMNS and not source.startswith(_OTHER_PREFIX)
        name = (_OTHER_PREFIX + source if is_renamed else source).replace("/", ".")
        if column and not alternatives and name not in others:
            others[name] = column
        elif source in stored:
            left_out.append(source)
    return others, left_out


def _column(episode: Recording, name: str) -> Column | None:
    try:
        values = episode.column(name)
    except Unusable:
        return None
    if values is None or values.dtype.kind not in "biuf" or not 0 < values[0].size <= _MAX_COLUMN_WIDTH:
        return None
    floats = "float64" if values.dtype == np.float64 else "float32"
    return Column(name, _DTYPES.get(values.dtype.kind, floats), values[0].size)
