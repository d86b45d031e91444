"""The settings of SmolVLA, pi0 and pi0.5."""

from dataclasses import dataclass
from typing import Any

from vla_rl._settings.fields import Settings, setting

MAX_CHUNK = 1000


@dataclass(kw_only=True)
class LeRobotSettings(Settings):
    """What `policy.KEY=` may set for a flow policy. `None` stands for the checkpoint's own value."""

    section = "policy."

    flow: str = setting("sde", "how RL explores: sde or noise", choices=("sde", "noise"), kind="flow method")
    flow_steps: int | None = setting(None, "denoising steps, for evaluation as well", low=1, high=100)
    noise_level: float = setting(0.5, "the strength of flow=sde's noise", low=1e-6)
    horizon: int | None = setting(None, "actions played for each decision", low=1, high=MAX_CHUNK)
    freeze_backbone: bool = setting(True, "train only the action expert and its projections")
    cameras: Any = setting(None, "the frames for each of the checkpoint's cameras, as in {camera1: agentview}")
    image_size: int | None = setting(None, "the side of the frames that are drawn, in pixels", low=16, high=1024)
    trust_statistics: bool = setting(False, "accept statistics of another suite, or that are unlike LIBERO's")
    tokenizer: str | None = setting(None, "the tokenizer's folder or hub id")
    backbone: str | None = setting(None, "SmolVLA only: the folder or hub id that has the SmolVLM's config.json")
    cuda_graphs: bool = setting(True, "on a GPU, replay the denoising loop as one CUDA graph")
    prefix_cache_gb: float | None = setting(
        None, "device memory for the frozen language model's results; by default a quarter of a GPU's", high=10_000
    )
    chunk_size: int | None = setting(None, "openpi only: the action_horizon of its training", low=1, high=MAX_CHUNK)
    norm_stats: str | None = setting(None, "openpi only: the norm_stats.json that it was trained with")
    state_in_prompt: bool = setting(False, "openpi's pi0.5 only: it was trained with discrete_state_input")
