"""What saving and sharding ask of any module that acts, whether or not it is a whole `Policy`."""

from torch import nn

_WEIGHT_USERS = ("forward", "sample", "score", "imitation_loss", "loss_on_inputs", "features", "candidates")


def methods_that_run_weights(policy: nn.Module) -> list[str]:
    """Return the names of the policy's methods through which its weights are run."""
    return [name for name in _WEIGHT_USERS if callable(getattr(policy, name, None))]


def trained_weights(policy: nn.Module) -> set[nn.Parameter]:
    """Return the weights that RL may change, or without `rl_parameters`, all that require a gradient."""
    parameters = getattr(policy, "rl_parameters", policy.parameters)()
    return {parameter for parameter in parameters if parameter.requires_grad}
