"""Settings of the commands for arms: `deploy`, `guard` and `rehearse`."""

from collections.abc import Sequence
from dataclasses import dataclass

from vla_rl._settings.data import Data, check_data
from vla_rl._settings.fields import MAX_SEED, Settings, setting
from vla_rl._settings.train import AUDIT_MODES, TRACKERS
from vla_rl._support.errors import UserError


@dataclass(kw_only=True)
class DeploySettings(Settings):
    """The arguments of `vla_rl.deploy.deploy` that are plain values."""

    robot: Sequence[str] | None = setting(
        None, "a profile's file, or simulated; several, with commas, feed one learner"
    )
    instruction: str | None = setting(None, "null: the policy's own, if it has only one")
    dry_run: bool = setting(False, "check everything, and move nothing")
    episodes: int = setting(10, "of all arms together, with those of a run that is resumed", low=1, high=100_000)
    max_steps: int = setting(400, "in an episode", low=1, high=100_000)
    demos: Data | None = setting(
        None, "demonstrations for algorithm.imitation, beside the operator's guidance", check=check_data
    )
    greedy: bool = setting(True, "a policy that is steered, or learns, always samples")
    audit: str = setting(
        "warn",
        "an arm cannot audit a reward's model: warn says so, require refuses it, skip is silent",
        choices=AUDIT_MODES,
    )
    trackers: Sequence[str] = setting((), "tensorboard, wandb", choices=TRACKERS, kind="tracker")
    resume: bool = setting(False, "go on with the run in out=: its recordings, its episode count and its learning")
    seed: int = setting(0, "of the policy's samples and of learning", high=MAX_SEED)


@dataclass(kw_only=True)
class GuardSettings(Settings):
    """The keys of `vla-rl guard`."""

    robot: str | None = setting(None, "a profile's file, or simulated")


@dataclass(kw_only=True)
class RehearseSettings(Settings):
    """The keys of `vla-rl rehearse`, apart from the scene's."""

    robot: str | None = setting("simulated", "or a profile that extends it")
    starts: str = setting(
        "fresh",
        "or official, reserved: those of `eval`, in order",
        choices=("fresh", "official", "reserved"),
        kind="set of starts",
    )
    operator: str = setting(
        "person",
        "or scripted: it arms, starts and judges, through the profile's Joy topic",
        choices=("person", "scripted"),
    )
    guidance: float = setting(
        0.0,
        "the share of episodes in which the scripted operator takes over once the object is held; 1: all of each",
        high=1,
    )
    guard: bool = setting(True, "false: you run guard.pyz yourself")
    seed: int = setting(0, "of the starts and of the scripted operator", high=2**64)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.guidance and self.operator != "scripted":
            raise UserError("guidance is the scripted operator's. Add operator=scripted.")
