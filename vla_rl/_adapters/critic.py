"""Any critic's required members, and its optional one."""

from vla_rl._adapters.members import require_members
from vla_rl.protocols import Critic

_REQUIRED = {
    "action_spec": "an ActionSpec that says what the actions that it judges mean",
    "cameras": "a tuple with the names of the cameras that it reads",
    "horizon": "the number of actions in a chunk",
    "q(obs, actions)": "which returns values [B, N]",
}


def check_critic(critic: Critic) -> None:
    """Refuse a critic that lacks a required member."""
    require_members(critic, "Critic", _REQUIRED)


def critic_image_size(critic: Critic) -> int | None:
    """Return the side of the frames that a critic wants, if it says."""
    return getattr(critic, "image_size", None)
