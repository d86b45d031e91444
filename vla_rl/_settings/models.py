"""Settings of the progress models that `model=` names. `counter`, `constant` and `truth` have none."""

from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl._settings.fields import PathLike, Settings, setting
from vla_rl._support.errors import UserError

MAX_FRAMES = 2000  # in one clip
_MAX_TOKENS = 10_000_000
_MAX_IMAGE_SIZE = 8192

_VLM = "a hub id or folder; with an endpoint, the served model's name"
_IMAGE_SIZE = "frames are stretched to this square; null keeps them whole"
_TEMPLATE = "a text file to use as the prompt"
_ENDPOINT_KEYS = ("api_key_env", "concurrency", "timeout", "retries")
_IN_PROCESS_KEYS = ("batch_size", "device")


@dataclass(kw_only=True)
class ModelSettings(Settings):
    """The base of every progress model's settings."""

    section: ClassVar[str] = "model."


@dataclass(kw_only=True)
class PairwiseSettings(ModelSettings):
    """A model that `progress fit` wrote, as `PairwiseCritic.load` takes it."""

    device: str = setting("auto", "auto, cpu, cuda or another of torch's devices")


@dataclass(kw_only=True)
class LiberoProgressSettings(ModelSettings):
    """`model=libero`: the model that comes with the package."""

    folder: str | None = setting(None, "One that `scripts/reproduce libero-progress` made, in place of the package's")
    device: str = setting("auto", "auto, cpu, cuda or another of torch's devices")


@dataclass(kw_only=True)
class LatentDistanceSettings(ModelSettings):
    """`model=srpo`: the distance to successful episodes, in an encoder's embedding."""

    encoder: str = setting(
        "facebook/dinov2-small", "any image or video encoder; SRPO's is facebook/vjepa2-vitg-fpc64-384"
    )
    image_size: int | None = setting(None, "null: the encoder's own", low=32, high=1024)
    shots: int = setting(4, "successful episodes to compare with", low=1, high=256)
    device: str = setting("auto", "auto, cpu, cuda or another of torch's devices")


@dataclass(kw_only=True)
class VideoValuesSettings(ModelSettings):
    """`model=v_ptr`: values that are learned from video without actions, when the model is made."""

    videos: Any = setting(None, "the episodes to learn from; those that succeed show the goal")
    steps: int = setting(1000, "optimiser steps", high=10_000_000)
    device: str = setting("auto", "of the image encoder: auto, cpu, cuda or another of torch's devices")


@dataclass(kw_only=True)
class PreferenceModelSettings(ModelSettings):
    """`model=preferences:FOLDER`: a model that `vla-rl preferences fit` wrote."""

    source: PathLike = setting("", "its folder or hub id")
    device: str = setting("auto", "of the image encoder: auto, cpu, cuda or another of torch's devices")


@dataclass(kw_only=True)
class PolicyCriticSettings(PairwiseSettings):
    """`model=policy:FOLDER`: a `mini` that `vla-rl sft policy.critic=true` wrote."""

    source: PathLike = setting("", "its folder or hub id")


@dataclass(kw_only=True)
class HelperSettings(Settings):
    """How to reach a VLM that advises, plans or compares."""

    vlm: str = setting("Qwen/Qwen3-VL-8B-Instruct", _VLM)
    endpoint: str | None = setting(
        None, "the base URL of an OpenAI-compatible server; null runs the VLM in this process"
    )
    api_key_env: str | None = setting(None, "endpoint: the name of the variable that holds its key")


@dataclass(kw_only=True)
class RobometerSettings(ModelSettings):
    """`model=robometer`: a VLM with heads for progress and success, which runs in this process."""

    vlm: str = setting("robometer/Robometer-4B", "a hub id or folder")
    processor: str = setting("Qwen/Qwen3-VL-4B-Instruct", "the VLM that it was tuned from, for its tokenizer")
    max_frames: int = setting(16, "all in one pass", low=2, high=MAX_FRAMES)
    image_size: int | None = setting(None, _IMAGE_SIZE, low=32, high=_MAX_IMAGE_SIZE)
    template: PathLike | None = setting(None, _TEMPLATE)
    device: str = setting("auto", "auto, cpu, cuda or another of torch's devices")


@dataclass(kw_only=True)
class VLMSettings(ModelSettings):
    """How to reach the VLM that a model asks."""

    vlm: str = setting("Qwen/Qwen3-VL-8B-Instruct", _VLM)
    reasoning_tokens: int = setting(
        8192, "further tokens for a VLM that reasons before it answers; 0 allows none", high=_MAX_TOKENS
    )
    endpoint: str | None = setting(
        None, "the base URL of an OpenAI-compatible server; null runs the VLM in this process"
    )
    api_key_env: str | None = setting(None, "endpoint: the name of the variable that holds its key")
    concurrency: int = setting(8, "endpoint: requests in flight", low=1, high=1024)
    timeout: float = setting(300.0, "endpoint: seconds of silence before a try is given up", low=0.01, high=1e6)
    retries: int = setting(6, "endpoint: further tries after a rate limit, a server error or a time-out", high=10_000)
    batch_size: int = setting(4, "in process: prompts in a batch", low=1, high=4096)
    device: str = setting("auto", "in process: auto, cpu, cuda or another of torch's devices")

    def __post_init__(self) -> None:
        if not isinstance(self.vlm, str) or not self.vlm.strip():
            raise UserError(f"model.vlm must be a hub id, a folder or a served model's name, not {self.vlm!r}.")
        super().__post_init__()
        if self.endpoint is None:
            self._refuse_changes(_ENDPOINT_KEYS, "without an endpoint")
        else:
            self._refuse_changes(_IN_PROCESS_KEYS, "with an endpoint")

    def _refuse_changes(self, names: tuple[str, ...], when: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(VLMSettings, name):
                raise UserError(f"model.{name} has no effect {when}. Leave it out.")


@dataclass(kw_only=True)
class GVLSettings(VLMSettings):
    """`model=gvl`: a VLM gives a percentage to each of an episode's frames, shown shuffled."""

    max_frames: int = setting(
        16, "the anchor and 15 shuffled frames, as in OpenGVL; the GVL paper takes 30", low=2, high=MAX_FRAMES
    )
    image_size: int | None = setting(244, _IMAGE_SIZE, low=1, high=_MAX_IMAGE_SIZE)
    shots: int = setting(0, "labelled example episodes", high=256)
    example_frames: int = setting(15, "in each example", low=2, high=MAX_FRAMES)
    temperature: float = setting(0.0, "OpenGVL samples at 1", high=100)
    max_tokens: int | None = setting(
        None,
        "null: 128 and 48 for each frame in process, the server's own limit on an endpoint",
        low=1,
        high=_MAX_TOKENS,
    )
    template: PathLike | None = setting(None, _TEMPLATE)


@dataclass(kw_only=True)
class TOPRewardSettings(VLMSettings):
    """`model=topreward`: how likely a VLM finds it that the video so far completes the task."""

    max_frames: int = setting(16, "one query for each", low=2, high=MAX_FRAMES)
    image_size: int | None = setting(448, _IMAGE_SIZE, low=1, high=_MAX_IMAGE_SIZE)
    min_span: float = setting(0.5, "a smaller range of log-probabilities is not stretched to fill 0..1", low=1e-6)
    new_turn: bool = setting(False, "endpoint: true for a server that cannot continue the user's text, as vLLM can")
    template: PathLike | None = setting(None, _TEMPLATE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.new_turn and self.endpoint is None:
            raise UserError("model.new_turn is only for endpoints that cannot continue a text. Leave it out.")


@dataclass(kw_only=True)
class VLACSettings(VLMSettings):
    """`model=vlac`: a VLM that was tuned to score pairs of frames."""

    vlm: str = setting("InternRobotics/VLAC", _VLM)
    max_frames: int = setting(32, "one query for each neighbouring pair", low=2, high=MAX_FRAMES)
    shots: int = setting(0, "1 shows a successful episode as the reference", high=1)
    example_frames: int = setting(9, "in the reference; 11 at most", low=2, high=11)
    accumulation: str = setting(
        "default",
        "what a negative score takes away: default, inverse or mixed",
        choices=("default", "inverse", "mixed"),
        kind="accumulation",
    )
    soft: bool = setting(False, "average over the likely numbers; an endpoint must give log-probabilities")


@dataclass(kw_only=True)
class DopamineSettings(VLMSettings):
    """`model=dopamine`: Robo-Dopamine, which compares two states that several cameras see."""

    vlm: str = setting("tanhuajie2001/Robo-Dopamine-GRM-2.0-8B-Preview", _VLM)
    max_frames: int = setting(32, "three queries for each when fused, otherwise one", low=2, high=MAX_FRAMES)
    views: int = setting(3, "cameras: front, left wrist, right wrist", low=1, high=3)
    mode: str = setting(
        "fused",
        "fused, incremental, forward or backward",
        choices=("fused", "incremental", "forward", "backward"),
        kind="mode",
    )
    guard: float | None = setting(None, "alpha of the consistency guard; null takes the plain mean")
    goal: PathLike | None = setting(
        None, "an image of the finished task; null takes the last frame of another, successful episode"
    )
    temperature: float = setting(0.0, "the authors sample at 0.1", high=100)
    max_tokens: int = setting(32, "in an answer", low=1, high=_MAX_TOKENS)
    template: PathLike | None = setting(
        None, f"{_TEMPLATE}; for released weights, their authors' examples/inference.py"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.guard is not None and self.mode != "fused":
            raise UserError("model.guard has no effect unless mode is fused. Leave it out.")
