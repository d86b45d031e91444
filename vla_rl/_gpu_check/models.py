"""The policies that are checked, with random weights, and scenes and episodes for them."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl._gpu_check import openvla, vlm
from vla_rl._gpu_check.plan import LEROBOT_MODELS, Unavailable
from vla_rl.checkpoint import load_policy
from vla_rl.policies import BasePolicy, Mini, Source, VlmPolicy, open_pretrained
from vla_rl.types import LIBERO_ACTIONS, Episode, EpisodeSpec, Observation

INSTRUCTIONS = ("open the top drawer", "pick up the black bowl and place it on the plate in the top drawer")
_OPENVLA_VARIANTS = {"oft": "oft", "openvla_chunk": "simplevla_rl", "openvla": "openvla"}
_ONE_GPU = {"lora": 32, "checkpointing": True}  # as that recipe has them
_STATE_SIZE = 8


@dataclasses.dataclass(frozen=True)
class Model:
    """One of `plan.MODELS`. Its checkpoint is written under `scratch` when it is first opened."""

    name: str
    scratch: Path
    full_size: bool

    @property
    def draws_tokens(self) -> bool:
        """Whether its actions are discrete, so that rounding can change one by much."""
        return self.name in ("openvla", "openvla_chunk")

    @property
    def tuning(self) -> dict[str, Any]:
        """The settings with which it is trained on one GPU."""
        if self.name == "mini":
            return {}
        if self.name in LEROBOT_MODELS:
            return {"horizon": 10} if self.full_size else {}
        return _ONE_GPU

    @property
    def plain(self) -> dict[str, Any]:
        """The settings under which it acts eagerly, with no adapter."""
        return {**self.tuning, "cuda_graphs": False} if self.name in LEROBOT_MODELS else {}

    def open(self, device: torch.device, dtype: str = "bfloat16", **settings: Any) -> BasePolicy:
        """Return the untrained policy. `mini` has no precision but float32."""
        if self.name == "mini":
            return self._mini(**settings).to(device)
        settings["dtype"] = dtype
        if self.name == "vlm":
            return self._vlm(device, settings)
        if self.name in LEROBOT_MODELS:
            return self.load(self._lerobot_checkpoint(), device, **settings)
        folder = self._checkpoint("openvla", openvla.write)
        return self.load(folder, device, variant=_OPENVLA_VARIANTS[self.name], **settings)

    def load(self, folder: Path, device: torch.device, **settings: Any) -> BasePolicy:
        """Return the policy in a checkpoint of this model."""
        with self._sizes():
            return load_policy(folder, str(device), **settings)

    def _sizes(self) -> contextlib.AbstractContextManager:
        """lerobot has the pi models' sizes in its code, so small ones are written and read under a patch."""
        if self.full_size or self.name not in LEROBOT_MODELS:
            return contextlib.nullcontext()
        from vla_rl._gpu_check.lerobot_models import small_pi

        return small_pi()

    def _mini(self, head: str = "gaussian") -> Mini:
        torch.manual_seed(0)
        sizes: dict[str, Any] = {} if self.full_size else {"image_size": 32, "width": 32}
        # With the instructions' vectors given, no text encoder is downloaded.
        return Mini(INSTRUCTIONS, head=head, _text_vectors=torch.randn(len(INSTRUCTIONS), 384), **sizes)

    def _vlm(self, device: torch.device, settings: dict[str, Any]) -> BasePolicy:
        layout = {
            "cameras": ["agentview", "wrist"],
            "image_size": 256 if self.full_size else 32,
            "state_size": _STATE_SIZE,
            "action_spec": dataclasses.asdict(LIBERO_ACTIONS),
        }
        source = Source(str(self._checkpoint("vlm", vlm.write)))
        return open_pretrained(VlmPolicy, source, device, {"head": "gaussian", "_layout": layout, **settings})

    def _lerobot_checkpoint(self) -> Path:
        if importlib.util.find_spec("lerobot") is None:
            raise Unavailable("lerobot is not installed. Run scripts/setup-lerobot.")
        from vla_rl._gpu_check.lerobot_models import write_checkpoint

        def write(folder: Path, full_size: bool) -> None:
            with self._sizes():
                write_checkpoint(folder, self.name, full_size, "cuda" if full_size else "cpu")

        return self._checkpoint(self.name, write) / "policy"

    def _checkpoint(self, name: str, write: Callable[[Path, bool], None]) -> Path:
        folder = self.scratch / f"{name}-{'full' if self.full_size else 'small'}"
        finished = folder.with_suffix(".finished")  # the folder cannot be renamed, since configs hold its path
        if not finished.exists():
            folder.mkdir(exist_ok=True)
            write(folder, self.full_size)
            finished.touch()
        return folder


def observe(policy: BasePolicy, rows: Sequence[int]) -> Observation:
    """Return a scene for each number in `rows`. Neighbours' instructions differ in length, so a batch is padded."""
    generators = [np.random.default_rng(row) for row in rows]
    return Observation(
        images={camera: np.stack([_frame(rng, policy.image_size) for rng in generators]) for camera in policy.cameras},
        state=np.array([rng.uniform(-0.5, 0.5, _STATE_SIZE) for rng in generators], np.float32),
        instruction=[INSTRUCTIONS[row % len(INSTRUCTIONS)] for row in rows],
        keys=np.array([[row, 0] for row in rows]),
    )


def draw_episodes(policy: BasePolicy, count: int) -> list[Episode]:
    """Return episodes of one decision each, all drawn in one batch."""
    obs = observe(policy, range(count))
    sample = policy.sample(obs, greedy=False)
    return [
        Episode(
            spec=EpisodeSpec(task=0, seed=row),
            task="random",
            instruction=obs.instruction[row],
            success=row % 2 == 0,
            diverged=False,
            costs=np.zeros(1),
            actions=sample.actions[[row]],
            steps=np.array([policy.horizon]),
            trace={name: values[[row]] for name, values in sample.trace.items()},
            log_prob=None if sample.log_prob is None else sample.log_prob[[row]],
            state=obs.state[[row, row]],
            progress=np.zeros(2),
            privileged=np.zeros((2, 0)),
            images={},
        )
        for row in range(count)
    ]


def advantages_of(episodes: Sequence[Episode]) -> list[np.ndarray]:
    """Return 1 for each success and -1 for each failure."""
    return [np.array([1.0 if episode.success else -1.0]) for episode in episodes]


def joined_trace(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    """Return the episodes' traces as one batch."""
    return {name: np.concatenate([episode.trace[name] for episode in episodes]) for name in episodes[0].trace}


@torch.no_grad()
def log_probs(policy: BasePolicy, trace: dict[str, np.ndarray]) -> np.ndarray:
    """Return [B, K, A]: the present log-probabilities of the draws in `trace`."""
    return policy.score(trace).log_prob.float().cpu().numpy()


def _frame(rng: np.random.Generator, side: int) -> np.ndarray:
    """Coloured tiles on a colour of the frame's own. To a random network, all frames of pure noise look alike."""
    tiles = rng.uniform(40, 215, 3) + rng.uniform(-40, 40, (8, 8, 3))
    index = np.arange(side) * len(tiles) // side
    return tiles[index][:, index].astype(np.uint8)
