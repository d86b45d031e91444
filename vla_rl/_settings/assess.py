"""Settings of the five `progress` commands. The command line adds `out`, `model` and the audit's `env`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl._settings.data import ORIENTATIONS, Data, check_data, data_sources
from vla_rl._settings.fields import MAX_SEED, PathLike, setting
from vla_rl._settings.models import MAX_FRAMES
from vla_rl._settings.runs import ResumeSettings
from vla_rl._support.errors import UserError, check_number

DEFAULT_ENCODER = "microsoft/resnet-18"
AUDIT_LOOPS = 3  # times that the audit's looping clip goes back and forth
MIN_AUDIT_FRAMES = 2 * AUDIT_LOOPS + 2

_EXAMPLES = "successful episodes, for models that take some; null: the data's other episodes"


@dataclass(kw_only=True)
class DataSettings(ResumeSettings):
    """What every `progress` command is told of its episodes."""

    draws_frames: ClassVar[bool] = False  # so that a data set's weight has an effect

    data: Data | None = setting(
        None, "videos or stills; LeRobot folders or hub ids; RLDS, HDF5 or ROS bags", check=check_data
    )
    instruction: str | None = setting(
        None, "the task, for episodes that have none; if all have one, it replaces theirs"
    )
    cameras: Sequence[str] | None = setting(None, "cameras to read; null: the model's own, or the main one")
    orientation: str | None = setting(
        None, "how the stored frames look: upright, mirrored, upside_down or rotated", choices=ORIENTATIONS
    )
    seed: int = setting(0, "of every random choice", high=MAX_SEED)

    def __post_init__(self) -> None:
        if isinstance(self.cameras, list | tuple):  # a camera may be named by a number, as in cameras=[0,1]
            self.cameras = [str(name) if type(name) is int else name for name in self.cameras]
        super().__post_init__()
        if self.data and not self.draws_frames and any(source.weight != 1 for source in data_sources(self.data)):
            raise UserError("data.weight applies to commands that train, and this one only scores. Leave it out.")


@dataclass(kw_only=True)
class ScoreSettings(DataSettings):
    """Draw a progress curve for each episode of a video, a folder or a data set."""

    examples: PathLike | None = setting(None, _EXAMPLES)
    frames: int | None = setting(
        None, "evenly spaced, in each episode; null: the model's number", low=2, high=MAX_FRAMES
    )
    videos: int = setting(50, "episodes to show in the report", high=1000)


@dataclass(kw_only=True)
class CurateSettings(ScoreSettings):
    """Rank a data set's episodes, and write the filter and step weights that `sft` takes."""

    keep: float | None = setting(
        None,
        "the best share of each task's episodes; null: those whose VOC and success score reach 0.5",
        low=0.001,
        high=1,
    )
    sharpness: float = setting(
        5.0, "a step weighs exp(sharpness * the gain in progress around it); 0 weighs all alike", high=100
    )


@dataclass(kw_only=True)
class FitSettings(DataSettings):
    """Train a pairwise progress model, on one demonstration or thousands."""

    draws_frames: ClassVar[bool] = True

    cameras: Sequence[str] | None = setting(None, "cameras to read; null: the first episode's, up to three")
    labels: str = setting(
        "keyframes",
        "equal shares between keyframes, where the data gives any; or time; or truth, which `vla-rl demos` records",
        choices=("time", "keyframes", "truth"),
        kind="kind of labels",
    )
    encoder: str = setting(DEFAULT_ENCODER, "any Hugging Face image encoder; it stays frozen")
    vlm: str | None = setting(None, "a VLM to adapt with LoRA, in place of the encoder")
    image_size: int | None = setting(None, "null: the data's, up to 112, or 256 for a VLM", low=32, high=1024)
    steps: int | None = setting(
        None, "optimiser steps; null: about six for each episode, and at least 600", low=1, high=10_000_000
    )
    align: bool | None = setting(
        None, "judge by alignment with the successes; null: for under five real ones of one task, and no failure"
    )
    held_out: float = setting(0.1, "the share of episodes that is only scored, rounded down", high=0.5)
    device: str = setting("auto", "auto, cpu, cuda or another of torch's devices")

    def __post_init__(self) -> None:
        if not self.encoder:
            raise UserError(f"encoder must be a hub id or a folder. Leave it out to use {DEFAULT_ENCODER}.")
        super().__post_init__()
        if self.vlm and self.encoder != DEFAULT_ENCODER:
            raise UserError("A VLM reads the frames itself. Give vlm or encoder, not both.")


@dataclass(kw_only=True)
class ProgressBenchSettings(DataSettings):
    """Compare progress models on the same frames, under OpenGVL's protocol."""

    cameras: Sequence[str] | None = setting(None, "cameras to read; null: the main one alone")
    seed: int = setting(42, "of the frames and examples that are drawn", high=MAX_SEED)
    examples: PathLike | None = setting(None, _EXAMPLES)
    episodes: int = setting(50, "the first so many are scored", low=1, high=10**9)
    frames: int = setting(15, "in each episode, besides the first", low=2, high=MAX_FRAMES)
    sampling: str = setting("random", "how the frames are chosen: random or even", choices=("random", "even"))
    price: Any = setting(None, "[prompt, completion], for a million tokens")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.price is None:
            return
        if not isinstance(self.price, Sequence) or len(self.price) != 2:
            raise UserError("price is two numbers, for a million prompt and completion tokens: price=[1.25,10].")
        for amount in self.price:
            check_number("price", amount)


@dataclass(kw_only=True)
class AuditSettings(DataSettings):
    """Say whether a progress model is fit to train on, from episodes whose truth is known."""

    data: Data | None = setting(
        None,
        "recorded episodes, of which reversed, frozen, looping and mislabelled copies are made too",
        check=check_data,
    )
    examples: PathLike | None = setting(None, _EXAMPLES)
    episodes: int = setting(3, "for each task and kind of episode; of the data, ten times as many", low=1, high=1000)
    frames: int | None = setting(
        None, "in every clip; null: the model's number, up to 24", low=MIN_AUDIT_FRAMES, high=MAX_FRAMES
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data and (self.instruction or self.cameras or self.orientation):
            raise UserError(
                "instruction, cameras and orientation describe data=. Give that as well, or leave them out."
            )
