"""How a checkpoint fits LIBERO. lerobot and openpi record no robot, so that is read from names and statistics."""

import re
from collections.abc import Mapping

from torch import Tensor

from vla_rl._support.errors import UserError, check_choice
from vla_rl.policies._source import Source
from vla_rl.types import LIBERO_ACTIONS, ActionSpec

STATE = "observation.state"
ACTION = "action"
STATE_SIZE = 8  # the hand's position and rotation vector, then the two fingers
Statistics = Mapping[str, Mapping[str, Tensor]]  # feature: {"mean": [size], ...}

_CAMERAS = {
    "image": "agentview",
    "agentview": "agentview",
    "agentview_image": "agentview",
    "base_0_rgb": "agentview",
    "image2": "wrist",
    "wrist": "wrist",
    "wrist_image": "wrist",
    "robot0_eye_in_hand_image": "wrist",
    "left_wrist_0_rgb": "wrist",
}
_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90")
_OVERRIDE = "set policy.trust_statistics=true"


def map_cameras(features: list[str], renamed: Mapping[str, str], asked: object) -> dict[str, str]:
    """Return the camera behind each image feature that is fed, in the checkpoint's order.

    `renamed` is the checkpoint's rename map, and `asked` the user's `policy.cameras`.
    """
    features = _without_padding(features)
    if asked is not None:
        return _asked_cameras(features, asked)

    name_in_data = {feature: name for name, feature in renamed.items() if feature in features}
    cameras = {}
    for feature in features:
        name = _short(name_in_data.get(feature, feature))
        left_empty = (
            bool(name_in_data) and feature not in name_in_data
        )  # a base model's slot that the data never filled
        if name in _CAMERAS:
            cameras[feature] = _CAMERAS[name]
        elif not left_empty:
            raise UserError(
                f"The checkpoint reads the camera {name}, which the environment lacks. Say which of "
                f"{', '.join(map(_short, features))} get which frames, as in policy.cameras={_example(features)}."
            )
    if not cameras:
        raise UserError("The checkpoint reads no camera. Give one that was fine-tuned on LIBERO.")
    return cameras


def seat_cameras(features: list[str], cameras: tuple[str, ...], asked: object) -> dict[str, str]:
    """As `map_cameras`, for another robot. Unless the user says otherwise, its cameras fill the features in order."""
    features = _without_padding(features)
    if asked is not None:
        return _asked_cameras(features, asked)
    if len(cameras) > len(features):
        raise UserError(
            f"The checkpoint reads {len(features)} cameras. Choose among {', '.join(cameras)} with cameras=."
        )
    return dict(zip(features, cameras, strict=False))


def check_robot(name: str, action_size: int, statistics: Statistics, trusted: bool) -> ActionSpec:
    """Return LIBERO's action spec, or refuse a checkpoint whose sizes or statistics are another robot's."""
    state = statistics.get(STATE, {})
    action = statistics.get(ACTION, {})
    _check_size(name, "actions", action_size, LIBERO_ACTIONS.size)
    for values in action.values():
        _check_size(name, "actions", values.numel(), LIBERO_ACTIONS.size)
    for values in state.values():  # not the config's size, which in a fine-tune may still be the base model's
        _check_size(name, "states", values.numel(), STATE_SIZE)
    if trusted:
        return LIBERO_ACTIONS

    if not _shows_libero_arm(state):
        raise UserError(
            f"Nothing in the state statistics of {name} shows LIBERO's arm. Give a checkpoint that was fine-tuned on "
            f"LIBERO or, if this one was, {_OVERRIDE}."
        )
    lowest_grippers = [action[key].flatten()[-1] for key in ("min", "q01") if key in action]
    if any(lowest > -0.5 for lowest in lowest_grippers):
        raise UserError(
            f"The gripper command of {name} never nears -1, which opens LIBERO's gripper. Give a checkpoint that was "
            f"trained on LIBERO's own actions or, if this one was, {_OVERRIDE}."
        )
    return LIBERO_ACTIONS


def trained_suites(source: Source) -> list[str]:
    """Return the suites in the name of the dataset that it was trained on, as in lerobot/libero_goal_image."""
    if "train_config.json" not in source.files:
        return []
    dataset = source.json("train_config.json").get("dataset")
    if not isinstance(dataset, dict):
        return []
    name = str(dataset.get("repo_id")).lower()
    suffixes = re.findall(r"libero((?:[_-]?(?:spatial|object|goal|long|10|90)(?![a-z0-9]))+)", name)
    words = re.findall(r"[a-z0-9]+", " ".join(suffixes).replace("long", "10"))
    return [suite for suite in _SUITES if suite.removeprefix("libero_") in words]


def check_suites(suites: list[str], tasks: list[str]) -> None:
    """Refuse tasks of LIBERO's other suites, if the checkpoint's `suites` are known."""
    if not suites:
        return
    for task in tasks:
        suite = task.partition("/")[0]
        if suite in _SUITES and suite not in suites:
            raise UserError(
                f"The checkpoint's statistics are for {' and '.join(suites)}, not {suite}. Choose other env.tasks, or "
                f"{_OVERRIDE}."
            )


def typical_value(statistics: Mapping[str, Tensor]) -> Tensor | None:
    """Return a feature's mean, or else the middle of its narrowest recorded range."""
    for low, high in (("mean", "mean"), ("q10", "q90"), ("q01", "q99"), ("min", "max")):
        if low in statistics and high in statistics:
            return (statistics[low] + statistics[high]).flatten() / 2
    return None


def _without_padding(features: list[str]) -> list[str]:
    return [feature for feature in features if not _short(feature).startswith("empty_camera")]


def _asked_cameras(features: list[str], asked: object) -> dict[str, str]:
    if not asked or not isinstance(asked, Mapping) or not all(isinstance(name, str) for name in asked.values()):
        raise UserError(f"policy.cameras must be a mapping, as in {_example(features)}, not {asked!r}.")
    for name in asked:
        check_choice("camera of the checkpoint", name, map(_short, features))
    return {feature: asked[_short(feature)] for feature in features if _short(feature) in asked}


def _check_size(name: str, kind: str, size: int, wanted: int) -> None:
    if size != wanted:
        raise UserError(
            f"{name} is for another robot: its {kind} have {size} numbers, and LIBERO's have {wanted}. Give a "
            "checkpoint that was fine-tuned on LIBERO."
        )


def _shows_libero_arm(state: Mapping[str, Tensor]) -> bool:
    """The hand points down, about half a turn about x, and the fingers open up to 4 cm in opposite directions."""
    typical = typical_value(state)
    if typical is None:
        return False
    turn_about_x = float(typical[3])
    left_finger, right_finger = typical[6:].tolist()
    return 2 < turn_about_x < 4.3 and 0 < left_finger < 0.05 and -0.05 < right_finger < 0


def _short(feature: str) -> str:
    return feature.rpartition(".")[2]


def _example(features: list[str]) -> str:
    pairs = zip(features, ("agentview", "wrist"), strict=False)
    return "'{" + ", ".join(f"{_short(feature)}: {camera}" for feature, camera in pairs) + "}'"
