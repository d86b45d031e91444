"""ALOHA's layout: a file for each episode, with plain images or a JPEG in each row."""

from pathlib import Path

import h5py
import numpy as np

from vla_rl.data._hdf5.group import GroupEpisode, is_video

_IMAGES = "observations/images"
_STATE = "observations/qpos"
_GRIPPERS = [6, 13]  # of two arms' 14 numbers


def is_aloha(file: h5py.File) -> bool:
    """Return whether a file has this layout."""
    return isinstance(file.get("action"), h5py.Dataset) and isinstance(file.get("observations"), h5py.Group)


class AlohaEpisode(GroupEpisode):
    """The file records no instruction, outcome or rate."""

    def __init__(self, name: str, path: Path, file: h5py.File) -> None:
        images = {
            camera: f"{_IMAGES}/{camera}"
            for camera, item in file.get(_IMAGES, {}).items()
            if "depth" not in camera and (is_video(item) or _holds_jpegs(item))
        }
        super().__init__(name, path, file, "action", images)

    def _column(self, name: str) -> np.ndarray | None:
        if name == "gripper":
            actions = self._joined(["action"])
            has_two_arms = actions is not None and actions.shape[1:] == (14,)
            return actions[:, _GRIPPERS].mean(axis=1) if has_two_arms else None  # type: ignore[index]
        return self._joined([_STATE if name == "state" else name])


def _holds_jpegs(item: object) -> bool:
    """Rows are padded to one length, or each has its own."""
    if not isinstance(item, h5py.Dataset):
        return False
    return (item.ndim == 2 and item.dtype == np.uint8) or (item.ndim == 1 and item.dtype.kind in "OS")
