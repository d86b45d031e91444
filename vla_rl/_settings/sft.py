"""The settings of `vla-rl sft`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vla_rl._settings.data import ORIENTATIONS, Data, check_data
from vla_rl._settings.fields import MAX_SEED, PathLike, Settings, setting
from vla_rl._settings.runs import ResumeSettings
from vla_rl._settings.train import TRACKERS
from vla_rl._support.errors import UserError
from vla_rl._support.framing import check_framing


@dataclass(kw_only=True)
class LayoutSettings(Settings):
    """How a policy will see a data set."""

    cameras: Sequence[str] | Mapping[str, str] | None = setting(
        None, "null: the data's. [a, b] chooses; {agentview: a, wrist: b} also renames"
    )
    image_size: int | None = setting(None, "null: the data's, which must then be square", low=16, high=1024)
    actions: str | Mapping[str, Any] | None = setting(
        None, "for data that do not record it: libero, or the fields of an ActionSpec"
    )
    orientation: str | None = setting(
        None,
        "for data that do not record it, how the stored frames look: upright, mirrored, upside_down or rotated",
        choices=ORIENTATIONS,
    )
    framing: Mapping[str, Any] | None = setting(
        None, "how a frame becomes a square: fit=stretch, pad or crop; crop.CAMERA=[left,top,right,bottom]; turn.CAMERA"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_framing(self.framing or {})


@dataclass(kw_only=True)
class SftSettings(LayoutSettings, ResumeSettings):
    """What `sft` clones, into which policy, and for how long."""

    data: Data | None = setting(
        None, "runs of `vla-rl demos`; LeRobot folders or hub ids; RLDS, HDF5 or ROS bags", check=check_data
    )
    curation: PathLike | None = setting(None, "a run of `vla-rl progress curate`, or its curation.json")
    policy: Any = setting(
        "mini", "or the folder or hub id of a VLM, which gets a new head, or of a policy to go on training"
    )
    steps: int = setting(3000, "optimiser steps", low=1, high=100_000_000)
    batch_size: int = setting(64, "frames in one optimiser step, over all ranks", low=1, high=65_536)
    microbatch_size: int | None = setting(
        None, "the most frames in one pass; null: as many of a batch as fit", low=1, high=100_000_000
    )
    learning_rate: float | None = setting(None, "null: 1e-3 for new weights, 2e-4 with LoRA, 2e-5 for pretrained ones")
    held_out: int | None = setting(None, "episodes kept out of training, to show their loss; null: one in a hundred")
    teacher: Any = setting(
        None, "scripted, or a checkpoint: it labels the states that the policy reaches in the data's scene (DAgger)"
    )
    teacher_episodes: int = setting(128, "that the policy plays for its teacher, in all", low=1, high=1_000_000)
    seed: int = setting(0, "of the new weights and the batches", high=MAX_SEED)
    device: str = setting("auto", "cpu, cuda, cuda:N or mps; auto takes a GPU if there is one")
    trackers: Sequence[str] = setting((), "tensorboard, wandb", choices=TRACKERS, kind="tracker")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher is None and self.teacher_episodes != SftSettings.teacher_episodes:
            raise UserError("teacher_episodes needs a teacher. Add teacher=scripted.")
