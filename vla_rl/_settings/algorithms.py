"""The settings of GRPO and PPO."""

from dataclasses import dataclass
from typing import ClassVar

from vla_rl._settings.fields import Settings, setting, with_default
from vla_rl._support.errors import UserError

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
    reward_to_go: bool = setting(False, "a decision gets no credit for rewards that came before it")
    # "Clip-higher": an unlikely action may gain more than a likely one may lose.
    clip_high: float = with_default(OnPolicySettings, "clip_high", 0.28)
    length_normalised: bool = with_default(OnPolicySettings, "length_normalised", True)

    def __post_init__(self) -> None:
        super().__post_init__()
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
