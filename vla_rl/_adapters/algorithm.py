"""Any algorithm's optional members."""

from dataclasses import dataclass

from vla_rl._adapters.members import class_name, require_members
from vla_rl._support.errors import UserError
from vla_rl.protocols import Actor, Algorithm
from vla_rl.types import Needs

_REQUIRED = {
    "setup(policy, run)": "which makes its optimisers",
    "iterate(source)": "which draws episodes, learns from them, and returns metrics",
    "state_dict()": "which returns what resuming needs",
    "load_state_dict(state)": "which restores what `state_dict` returned",
}


@dataclass(frozen=True)
class AlgorithmTraits:
    """The optional members of `protocols.Algorithm`, and those that only built-in algorithms have."""

    needs: Needs
    actor: Actor | None
    gamma: float | None
    cost_limit: float | None
    microbatch_size: int | None
    imitation: float | None  # the weight of its loss on demonstrations
    episodes_per_draw: int | None
    update_seconds: float | None  # for each decision collected, by its trial pass


def algorithm_traits(algorithm: Algorithm) -> AlgorithmTraits:
    """Check that `algorithm` is one, and return what else it offers at present."""
    require_members(algorithm, "Algorithm", _REQUIRED)
    needs = getattr(algorithm, "needs", Needs())
    if not isinstance(needs, Needs):
        raise UserError(f"{class_name(algorithm)}.needs must be a vla_rl.types.Needs, not a {type(needs).__name__}.")
    return AlgorithmTraits(
        needs=needs,
        actor=getattr(algorithm, "actor", None) if not needs.log_probs else None,
        gamma=getattr(algorithm, "gamma", None),
        cost_limit=getattr(algorithm, "cost_limit", None),
        microbatch_size=getattr(algorithm, "rows_per_pass", getattr(algorithm, "microbatch_size", None)),
        imitation=getattr(algorithm, "imitation", None),
        episodes_per_draw=getattr(algorithm, "episodes_per_draw", None),
        update_seconds=getattr(algorithm, "update_seconds", None),
    )
