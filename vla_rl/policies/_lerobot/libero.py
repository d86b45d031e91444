"""How a checkpoint fits LIBERO. lerobot records no robot, so that is read from names and statistics."""

import re
from collections.abc import Mapping

from torch import Tensor

from vla_rl._support.errors import UserError, check_choice
from vla_rl.policies._source import Source
from vla_rl.types import LIBERO_ACTIONS, ActionSpec

STATE, ACTION = "observation.state", "action"
STATE_SIZE = 8
Statistics = Mapping[str, Mapping[str, Tensor]]  # feature: {"mean": [size], ...}

_CAMERAS = dict.fromkeys(("image", "agentview", "agentview_image", "base_0_rgb"), "agentview")
_CAMERAS |= dict.fromkeys(("image2", "wrist", "wrist_image", "robot0_eye_in_hand_image", "left_wrist_0_rgb"), "wrist")
_SUITES = ("libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90")
_OVERRIDE = "set policy.trust_statistics=true"


def map_cameras(features: list[str], renamed: Mapping[str, str], asked: object) -> dict[str, str]:
    """The camera behind each image feature that is fed, in the checkpoint's order. `renamed` is its rename map."""
    features = [feature for feature in features if not _short(feature).startswith("empty_camera")]
    if asked is not None:
        if not (asked and isinstance(asked, Mapping) and all(isinstance(name, str) for name in asked.values())):
            raise UserError(f"policy.cameras must be a mapping, as in {_example(features)}, not {asked!r}.")
        for name in asked:
            check_choice("camera of the checkpoint", name, map(_short, features))
        return {feature: asked[_short(feature)] for feature in features if _short(feature) in asked}
    recorded = {feature: name for name, feature in renamed.items() if feature in features}
    views = {}
    for feature in features:
        name = _short(recorded.get(feature, feature))
        if name in _CAMERAS:
            views[feature] = _CAMERAS[name]
        elif feature in recorded or not recorded:  # or else it is a base model's slot, which the data left empty
            raise UserError(
                f"The checkpoint reads the camera {name}, which the environment lacks. Say which of "
                f"{', '.join(map(_short, features))} get which frames, as in policy.cameras={_example(features)}."
            )
    if not views:
        raise UserError("The checkpoint reads no camera. Give one that was fine-tuned on LIBERO.")
    return views


def check_robot(name: str, action_size: int, statistics: Statistics, trusted: bool) -> ActionSpec:
    """The state's size is taken from its statistics: a fine-tune's config may still have the base model's."""
    state, action = statistics.get(STATE, {}), statistics.get(ACTION, {})
    sizes = [("actions", LIBERO_ACTIONS.size, action_size)]
    sizes += [("actions", LIBERO_ACTIONS.size, values.numel()) for values in action.values()]
    sizes += [("states", STATE_SIZE, values.numel()) for values in state.values()]
    for kind, wanted, size in sizes:
        if size != wanted:
            raise UserError(
                f"{name} is for another robot: its {kind} have {size} numbers, and LIBERO's have {wanted}. Give a "
                "checkpoint that was fine-tuned on LIBERO."
            )
    if trusted:
        return LIBERO_ACTIONS
    # The hand points down, about half a turn about x, and the fingers open up to 4 cm in opposite directions.
    usual = _usual(state)
    if usual is None or not (2 < usual[3] < 4.3 and 0 < usual[6] < 0.05 and -0.05 < usual[7] < 0):
        raise UserError(
            f"Nothing in the state statistics of {name} shows LIBERO's arm. Give a checkpoint that was fine-tuned on "
            f"LIBERO or, if this one was, {_OVERRIDE}."
        )
    if any(action[key].flatten()[-1] > -0.5 for key in ("min", "q01") if key in action):
        raise UserError(
            f"The gripper command of {name} never nears -1, which opens LIBERO's gripper. Give a checkpoint that was "
            f"trained on LIBERO's own actions or, if this one was, {_OVERRIDE}."
        )
    return LIBERO_ACTIONS


def trained_suites(source: Source) -> list[str]:
    """Those in the name of the dataset that it was trained on, as in lerobot/libero_goal_image."""
    dataset = source.json("train_config.json").get("dataset") if "train_config.json" in source.files else None
    name = str(dataset.get("repo_id") if isinstance(dataset, dict) else "").lower()
    runs = re.findall(r"libero((?:[_-]?(?:spatial|object|goal|long|10|90)(?![a-z0-9]))+)", name)
    words = re.findall(r"[a-z0-9]+", " ".join(runs).replace("long", "10"))
    return [suite for suite in _SUITES if suite.removeprefix("libero_") in words]


def check_suites(suites: list[str], tasks: list[str]) -> None:
    for suite in (task.partition("/")[0] for task in tasks):
        if suites and suite in _SUITES and suite not in suites:
            raise UserError(
                f"The checkpoint's statistics are for {' and '.join(suites)}, not {suite}. Choose other env.tasks, or "
                f"{_OVERRIDE}."
            )


def _usual(statistics: Mapping[str, Tensor]) -> Tensor | None:
    for low, high in (("mean", "mean"), ("q10", "q90"), ("q01", "q99"), ("min", "max")):
        if low in statistics and high in statistics:
            return (statistics[low] + statistics[high]).flatten() / 2
    return None


def _short(feature: str) -> str:
    return feature.rpartition(".")[2]


def _example(features: list[str]) -> str:
    pairs = zip(features, ("agentview", "wrist"), strict=False)
    return "'{" + ", ".join(f"{_short(feature)}: {camera}" for feature, camera in pairs) + "}'"
