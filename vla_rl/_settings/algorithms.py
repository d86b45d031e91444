"""The settings of the built-in algorithms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl._settings.fields import PathLike, Settings, setting, with_default
from vla_rl._settings.models import HelperSettings
from vla_rl._support.errors import UserError, check_number

RATIO_LEVELS = ("token", "action", "chunk")
_MAX_EPISODES = 100_000  # in one iteration
_MAX_DECISIONS = 100_000_000


@dataclass(kw_only=True)
class OnPolicySettings(Settings):
    """Of the clipped update that GRPO and PPO share."""

    section: ClassVar[str] = "algorithm."

    learning_rate: float | None = setting(None, "Adam's; null: the policy's own, which is 3e-4 for mini")
    epochs: int = setting(4, "passes over an iteration's decisions", low=1, high=10_000)
    minibatch_size: int = setting(256, "decisions in one optimiser step, over all ranks", low=1, high=_MAX_DECISIONS)
    minibatch_episodes: int | None = setting(
        None, "whole episodes in one optimiser step, in place of minibatch_size", low=1, high=_MAX_EPISODES
    )
    microbatch_size: int | None = setting(
        None, "decisions in one pass, on one rank; null: as many as fit", low=1, high=_MAX_DECISIONS
    )
    clip_low: float = setting(0.2, "the ratio is clipped below 1 - clip_low")
    clip_high: float = setting(0.2, "the ratio is clipped above 1 + clip_high")
    dual_clip: float | None = setting(3.0, "bounds the loss of a bad action that became far likelier", low=1)
    ratio: str = setting("chunk", "what has one probability ratio", choices=RATIO_LEVELS, kind="ratio level")
    temperature: float = setting(1.0, "widens the policy, in sampling and in the update alike", low=1e-6)
    length_normalised: bool = setting(False, "episodes weigh equally, however long they are")
    max_kl: float | None = setting(0.1, "the update stops once the policy has moved this far; null: never", low=1e-6)
    kl_penalty: float = setting(0.0, "the weight of the KL divergence from the policy that the run began with")
    max_grad_norm: float = setting(1.0, "the gradient is clipped to this norm", low=1e-6)
    entropy_bonus: float = setting(0.0, "the weight of the policy's entropy")
    imitation: float = setting(0.0, "the weight of a cloning loss on demos=, and on an operator's takeovers")
    self_imitation: float = setting(0.0, "the weight of a likelihood loss on the iteration's own successes")
    cost_limit: float | None = setting(None, "on an episode's mean safety cost; null: cost is ignored")
    multiplier_rate: float = setting(0.035, "the step of the cost limit's Lagrange multiplier")


@dataclass(kw_only=True)
class GRPOSettings(OnPolicySettings):
    """Of `algorithm=grpo`."""

    groups: int = setting(8, "starts in an iteration", low=1, high=10_000)
    group_size: int = setting(8, "episodes from each start", low=2, high=1024)
    sampling_rounds: int = setting(3, "groups with equal returns are drawn again, in so many rounds", low=1, high=1000)
    mixed_groups_only: bool = setting(False, "also drop groups whose episodes all succeed, or all fail")
    min_spread: float = setting(0.0, "returns that span less than this count as equal: a learned reward's noise")
    reward_to_go: bool = setting(False, "a decision gets no credit for rewards that came before it")
    stage_credit: bool = setting(False, "a decision is judged only on whether the reward's next milestone was reached")
    # "Clip-higher": an unlikely action may gain more than a likely one may lose.
    clip_high: float = with_default(OnPolicySettings, "clip_high", 0.28)
    length_normalised: bool = with_default(OnPolicySettings, "length_normalised", True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stage_credit and self.reward_to_go:
            raise UserError("algorithm.stage_credit and reward_to_go are two ways to give credit. Choose one.")
        if self.groups * self.group_size > _MAX_EPISODES:
            raise UserError(f"algorithm.groups times group_size must be at most {_MAX_EPISODES}. Lower one of them.")


@dataclass(kw_only=True)
class PPOSettings(OnPolicySettings):
    """Of `algorithm=ppo`."""

    episodes: int = setting(64, "episodes in an iteration", low=1, high=_MAX_EPISODES)
    gamma: float = setting(0.99, "the discount for each decision", high=1)
    gae_lambda: float = setting(0.95, "GAE's lambda", high=1)
    gae_alpha: float | None = setting(
        None, "VAPO's lambda of 1 - 1 / (alpha x decisions), never below gae_lambda", low=1e-6
    )
    normalise_advantages: bool = setting(True, "standardise advantages over the iteration")
    critic_learning_rate: float = setting(1e-3, "Adam's, for the value network")
    critic_warmup: int = setting(2, "first iterations in which only the value network learns", high=1_000_000)
    value_features: bool = setting(True, "the value network reads the policy's features of images and instruction")
    value_privileged: bool = setting(True, "it also reads the simulator's true state and progress, as no arm can")
    value_clip: float | None = setting(None, "how far a value may move in one iteration", low=1e-6)
    value_bins: int | None = setting(None, "bins of an HL-Gauss value head; 101 is usual", low=2, high=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_clip and self.value_bins:
            raise UserError("A histogram of values cannot be clipped. Set algorithm.value_clip or value_bins to null.")


@dataclass(kw_only=True)
class ReplaySettings(Settings):
    """Of every algorithm that learns edits from a replay."""

    section: ClassVar[str] = "algorithm."

    episodes: int = setting(8, "episodes in an iteration", low=1, high=_MAX_EPISODES)
    warmup: int = setting(16, "episodes in the replay before the first update", low=1, high=_MAX_EPISODES)
    edit_limits: Any = setting(
        None, "the most that is added to each of an action's numbers, as a list; null: 0.5, and 0 for a hand's turns"
    )
    temperature: float = setting(1.0, "widens the noise that explores", low=1e-6, high=100)
    narrow_to: float = setting(0.5, "the share of that noise that is left once many episodes have succeeded", high=1)
    privileged: bool = setting(False, "the editor reads the simulator's true state, as a teacher may and no arm can")
    replay: Sequence[PathLike] | None = setting(None, "earlier off-policy runs, whose experience this one starts with")
    replay_size: int = setting(100_000, "the newest decisions that are kept", low=100, high=_MAX_DECISIONS)
    updates: float = setting(2.0, "steps of the critics for each new decision", low=0.01, high=1000)
    batch_size: int = setting(128, "decisions in one step", low=4, high=65_536)
    gamma: float = setting(0.95, "the discount for each decision", high=1)
    return_steps: int = setting(
        2, "decisions whose rewards a target sums before it trusts the critics", low=1, high=100
    )
    critic_learning_rate: float = setting(1e-3, "Adam's, for the critics")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_edit_limits("algorithm.edit_limits", self.edit_limits)
        if isinstance(self.replay, PathLike):
            self.replay = [self.replay]


@dataclass(kw_only=True)
class OffPolicySettings(ReplaySettings):
    """Of `algorithm=off_policy`."""

    critics: int = setting(2, "networks in the ensemble", low=1, high=64)
    learning_rate: float = setting(3e-4, "Adam's, for the editor")
    edit_penalty: float = setting(0.3, "the weight of an edit's squared size")
    guidance: float = setting(1.0, "the weight of the distance from the edits of demos= and of takeovers")


@dataclass(kw_only=True)
class CQNSettings(ReplaySettings):
    """Of `algorithm=cqn` and `cqn_as`."""

    sequence: int = setting(1, "stretches of a chunk that each get their own offset", low=1, high=16)
    edit_penalty: float = setting(1.0, "the share of Q that a bin loses for its squared distance from no edit")
    margin: float = setting(0.01, "by which a success's or a takeover's own bin should lead the others")
    imitate_successes: float = setting(0.01, "the weight of that margin's loss")


@dataclass(kw_only=True)
class MoDemSettings(OffPolicySettings):
    """Of `algorithm=modem`."""

    critics: int = setting(5, "networks in the ensemble", low=2, high=64)
    caution: float = setting(1.0, "standard deviations among the critics that are taken off a candidate's value")
    handover: int = setting(200, "episodes over which the model takes over the ranking", low=1, high=_MAX_DECISIONS)


@dataclass(kw_only=True)
class VPTRSettings(OffPolicySettings):
    """Of `algorithm=v_ptr`."""

    videos: PathLike | None = setting(None, "episodes to learn the critics' features from; they need no actions")
    video_steps: int = setting(1000, "optimiser steps on them; 0 leaves the features random", high=10_000_000)


@dataclass(kw_only=True)
class VARLSettings(HelperSettings, OffPolicySettings):
    """Of `algorithm=varl`."""

    questions: int = setting(4, "moments of each episode that the advisor is asked about", low=1, high=1000)
    cut_off: int = setting(48, "episodes after which advice is neither sought nor followed", low=1, high=_MAX_DECISIONS)
    advice_weight: float = setting(0.05, "of the loss on the advice")
    scripted_accuracy: float | None = setting(
        None, "in place of the VLM, a script that reads the true state and is right this often", high=1
    )


@dataclass(kw_only=True)
class DistillSettings(Settings):
    """Of `algorithm=distill`."""

    section: ClassVar[str] = "algorithm."

    teacher: Any = setting(None, "the checkpoint or run whose actions the policy learns")
    episodes: int = setting(16, "episodes in an iteration", low=1, high=_MAX_EPISODES)
    temperature: float = setting(0.5, "widens the policy as it plays", low=1e-6, high=100)
    steps: int = setting(100, "optimiser steps on an iteration's episodes", low=1, high=1_000_000)
    batch_size: int = setting(64, "decisions in one step, over all ranks", low=1, high=65_536)
    microbatch_size: int | None = setting(
        None, "decisions in one pass, on one rank; null: as many as fit", low=1, high=65_536
    )
    learning_rate: float | None = setting(None, "Adam's; null: the policy's own, which is 3e-4 for mini")


def check_edit_limits(key: str, limits: Any) -> None:
    """Refuse anything but None, or a list of limits of which some are positive."""
    if limits is None:
        return
    if not isinstance(limits, list | tuple):
        raise UserError(f"{key} is a list with a limit for each of an action's numbers, not {limits!r}.")
    for limit in limits:
        check_number(f"each of {key}", limit, 0, 1e6)
    if not any(limits):
        raise UserError(f"{key} allows no edit at all. Make at least one of them positive.")
