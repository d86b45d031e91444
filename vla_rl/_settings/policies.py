"""The keys under `policy.`, for each family of built-in policies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from vla_rl._settings.fields import Settings, setting

HEADS = ("token", "gaussian", "residual", "flow_sde", "flow_noise")
OPENVLA_VARIANTS = ("openvla", "oft", "simplevla_rl", "rlinf")
CLONE_DEVIATION = 0.1  # a clone is near its goal, which the wider noise that suits a new policy would miss
DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(kw_only=True)
class HeadSettings(Settings):
    """The action head of a new policy."""

    section: ClassVar[str] = "policy."

    head: str = setting("residual", "the distribution over action chunks", choices=HEADS, kind="head")
    horizon: int = setting(8, "actions in a chunk", low=1, high=64)
    width: int = setting(256, "the size of the feature vector that the head reads", low=8, high=4096)


@dataclass(kw_only=True)
class MiniSettings(HeadSettings):
    """A new `mini`. Its cameras, state and actions follow from the data or the environment."""

    network: str = setting(
        "plain",
        "deep learns many tasks sooner; privileged reads LIBERO's true state and no camera, and serves as a teacher",
        choices=("plain", "deep", "privileged"),
        kind="network",
    )
    critic: bool = setting(False, "sft also teaches it to judge progress, as VLAC does: see model=policy:FOLDER")
    text_encoder: str = setting(DEFAULT_TEXT_ENCODER, "the folder or hub id of the instructions' frozen encoder")
    deviation: float | None = setting(
        None,
        f"of the residual or gaussian head's noise, where actions span -1 to 1; null: 0.2, or {CLONE_DEVIATION} by sft",
        low=1e-4,
        high=10,
    )


@dataclass(kw_only=True)
class VlmPolicySettings(HeadSettings):
    """A VLM under a new head."""

    freeze_backbone: bool = setting(False, "train only the head, and run the VLM once for each frame")


@dataclass(kw_only=True)
class TuningSettings(Settings):
    """How any pretrained policy is run and trained."""

    section: ClassVar[str] = "policy."

    dtype: str = setting("auto", "of the weights; auto: as its authors run it", choices=("auto", "float32", "bfloat16"))
    lora: int | None = setting(None, "the rank of LoRA adapters; null: train the weights themselves", low=1, high=1024)
    checkpointing: bool = setting(False, "recompute activations in the backward pass, to save memory")


@dataclass(kw_only=True)
class OpenVLASettings(Settings):
    """An OpenVLA checkpoint. A null setting is read from its files."""

    section: ClassVar[str] = "policy."

    variant: str | None = setting(None, "whose code it was trained with", choices=OPENVLA_VARIANTS)
    statistics: str | None = setting(None, "the data set whose statistics scale its actions")
    libero: bool | None = setting(None, "follow LIBERO's conventions for frames and the gripper")
    cameras: Sequence[str] | None = setting(None, "the cameras that it reads, in order")
    crop: bool | None = setting(None, "keep the central 90% of each frame's area")
    adapter: bool | None = setting(None, "apply the checkpoint's lora_adapter/ to its weights")
    freeze_backbone: bool = setting(False, "train only the action head")
