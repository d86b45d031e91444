"""From a checkpoint's config to a network without weights."""

import io
from contextlib import redirect_stdout
from typing import Any

import draccus
import torch
from accelerate import init_empty_weights
from lerobot.configs import PreTrainedConfig

from vla_rl._settings.lerobot import MAX_CHUNK
from vla_rl._support.errors import UserError, check_count
from vla_rl.policies._lerobot.network import Network
from vla_rl.policies._lerobot.pi import Pi
from vla_rl.policies._lerobot.smolvla import SmolVla
from vla_rl.policies._source import Source

_UNSUPPORTED = ("use_peft", "adapt_to_pi_aloha", "use_visual_memory", "use_proprioceptive_memory")
_MAX_ACTION_SIZE = 1000


def decode_config(source: Source, fields: dict[str, Any]) -> Any:
    """Return lerobot's config object for the `fields` of its config.json."""
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise UserError(f"{source.name} has {name}, which vla-rl does not support. Give a checkpoint without it.")
    try:
        config = draccus.decode(PreTrainedConfig, fields | {"device": "cpu", "use_amp": False, "compile_model": False})
        _check_shapes(config)
    except Exception as error:  # draccus wraps some errors and not others
        raise _unusable(source, error) from None
    return config


def steps_field(config: Any) -> str:
    """Return the config's name for the number of denoising steps."""
    return "num_steps" if config.type == "smolvla" else "num_inference_steps"


def build(
    source: Source, config: Any, dtype: torch.dtype | None, backbone: str | None, horizon: int, fed_cameras: int
) -> Network:
    """Return the network that `config` describes, with its parameters on the meta device."""
    if backbone and config.type != "smolvla":
        raise UserError("A pi checkpoint describes its own backbone. Leave out policy.backbone.")
    try:
        with init_empty_weights(include_buffers=False), redirect_stdout(io.StringIO()):
            if config.type == "smolvla":
                return SmolVla(config, dtype, backbone, horizon, fed_cameras)
            return Pi(config, dtype)
    except UserError:
        raise
    except Exception as error:  # lerobot checks few of the sizes before it uses them
        raise _unusable(source, error) from None


def _check_shapes(config: Any) -> None:
    action = config.action_feature
    if not action or not config.image_features:
        raise ValueError("it lacks an action or an image feature")
    if len(action.shape) != 1 or any(len(image.shape) != 3 for image in config.image_features.values()):
        raise ValueError("a feature has the wrong number of dimensions")
    check_count("chunk_size", config.chunk_size, 1, MAX_CHUNK)
    check_count("max_action_dim", config.max_action_dim, action.shape[0], _MAX_ACTION_SIZE)


def _unusable(source: Source, error: Exception) -> UserError:
    cause = " ".join(str(error).split())[:200]
    return UserError(f"The config.json of {source.name} is not one that lerobot can use ({cause}). Mend or replace it.")
