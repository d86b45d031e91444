"""The keys that only the command line has. In Python, their place is taken by objects and positional arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vla_rl._settings.envs import LiberoSettings
from vla_rl._settings.fields import PathLike, Settings, setting
from vla_rl._settings.models import PairwiseSettings
from vla_rl._settings.steering import SteeringSettings
from vla_rl._support.errors import UserError


@dataclass(kw_only=True)
class OutSettings(Settings):
    """Where a command writes."""

    out: PathLike | None = setting(None, "the folder to write; null: a new one under runs/")


@dataclass(kw_only=True)
class OptionalOutSettings(Settings):
    """Where a command that only prints may also write."""

    out: PathLike | None = setting(None, "a folder for result.json, if one is wanted; data= always gets one")


@dataclass(kw_only=True)
class PicturesOutSettings(Settings):
    """Where `vla-rl tasks` draws."""

    out: PathLike | None = setting(None, "a folder for a picture of each task, if those are wanted")


@dataclass(kw_only=True)
class DeviceSettings(Settings):
    """Where a policy runs."""

    device: str = setting("auto", "cpu, cuda, cuda:N or mps; auto takes a GPU if there is one")


@dataclass(kw_only=True)
class CheckpointSettings(Settings):
    """A policy that must have weights here."""

    policy: PathLike | None = setting(None, "a checkpoint's folder, or a hub id")


@dataclass(kw_only=True)
class TemperatureSettings(Settings):
    """How widely a policy samples."""

    temperature: float = setting(1.0, "of the policy's samples, where it samples", low=1e-6)


@dataclass(kw_only=True)
class SteeredSettings(SteeringSettings):
    """Whether a policy is steered, and by what."""

    steering: PathLike | None = setting(None, "a critic's folder or hub id, or random")

    def __post_init__(self) -> None:
        super().__post_init__()
        changed = [name for name, usual in vars(SteeringSettings()).items() if vars(self)[name] != usual]
        if changed and not self.steering:
            raise UserError(f"{changed[0]} applies to steering. Give steering=PATH, a run of `vla-rl critic`.")


@dataclass(kw_only=True)
class AuditedCriticSettings(Settings):
    """Which critic `vla-rl critic audit` tries."""

    steering: PathLike | None = setting(None, "the critic's folder or hub id")


@dataclass(kw_only=True)
class DemosCommandSettings(Settings):
    """Whom `vla-rl demos` records."""

    policy: PathLike | None = setting("scripted", "or a checkpoint's folder, a hub id, or ws://HOST:PORT")


@dataclass(kw_only=True)
class EvalCommandSettings(Settings):
    """Whom `vla-rl eval` scores, and in which scene."""

    policy: PathLike | None = setting(None, "a checkpoint's folder, a hub id, ws://HOST:PORT, or scripted")
    compare: PathLike | None = setting(None, "a second policy, to run on the same starts; it is never steered")
    setting: str = setting(
        "official",
        "or trained: with the shift and perturbations that the policy was trained under",
        choices=("official", "trained"),
    )


@dataclass(kw_only=True)
class DeployCommandSettings(Settings):
    """Who drives the arm in `vla-rl deploy`."""

    policy: PathLike | None = setting(None, "a checkpoint's folder, a hub id, ws://HOST:PORT, or operator")


@dataclass(kw_only=True)
class InspectSettings(CheckpointSettings):
    """Of `vla-rl inspect`."""

    gpus: int = setting(8, "for the estimate of sharded training", low=1, high=1_000_000)


@dataclass(kw_only=True)
class BenchSettings(Settings):
    """Of `vla-rl bench`."""

    policy: PathLike | None = setting(None, "time simulation, rendering, inference and the update for this one")
    microbatch_size: int | None = setting(None, "decisions in one pass of its update", low=1, high=100_000_000)
    repeats: int = setting(3, "each from other starts", low=1, high=10_000)
    scaling: bool = setting(True, "with no policy: also measure threads, batch size, memory and start-up")


@dataclass(kw_only=True)
class FittedModelSettings(PairwiseSettings):
    """Of `model=FOLDER`."""

    source: PathLike = setting("", "the folder or hub id of a run of `vla-rl progress fit`")
    align: bool = setting(True, "false: use its network alone, even if it has examples to align with")


@dataclass(kw_only=True)
class OneModelSettings(Settings):
    """The progress model of `progress score`, `audit` and `curate`."""

    model: Any = setting(None, "a name below, NAME:VLM, or the folder or hub id of a fitted model")


@dataclass(kw_only=True)
class SeveralModelsSettings(Settings):
    """The progress models of `progress bench`."""

    model: Any = setting(None, "one or more, each as for `progress score`; model.KEY= goes to each that has the key")


@dataclass(kw_only=True)
class AuditSceneSettings(LiberoSettings):
    """The scene that `progress audit` simulates."""

    tasks: Sequence[str] | None = setting(
        None, "to simulate; null: none if there is data, or else the model's own, or libero_object/0"
    )


@dataclass(kw_only=True)
class ListedTasksSettings(LiberoSettings):
    """What `vla-rl tasks` lists."""

    tasks: Sequence[str] | None = setting(None, "suites, tasks, .bddl files or folders of them; null: list the suites")


@dataclass(kw_only=True)
class RehearsalSceneSettings(LiberoSettings):
    """The scene that `rehearse` publishes."""

    tasks: Sequence[str] | None = setting("libero_object/0", "the task to publish")
