"""VARL-style advice (arXiv 2509.21126): a VLM suggests moves, and for a while the editor is drawn towards them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vla_rl._settings.algorithms import VARLSettings
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl.algorithms._off_policy.algorithm import OffPolicy
from vla_rl.algorithms._off_policy.learner import Learner
from vla_rl.algorithms._off_policy.td3 import TD3
from vla_rl.policies import Editor
from vla_rl.protocols import Actor
from vla_rl.types import Episode, Needs, RunInfo, ScoredEpisode

# In pairs, for an edit's x, y, z and gripper. LIBERO's main camera faces the arm, whose x points at it.
MOVES = ("nearer", "farther", "right", "left", "up", "down", "close", "open")
_SIZE = 0.5  # of an advised edit
_DEVIATION = 0.25  # of the noise that explores
_GATE = 1.0  # deviations
_ARRIVED = 0.02  # metres


@dataclass(kw_only=True)
class VARL(VARLSettings, OffPolicy):
    """`OffPolicy`, with advice at a few moments of each early episode. The reward is untouched."""

    needs = Needs(log_probs=False, images=True)

    def setup(self, policy: Actor, run: RunInfo) -> None:
        """Check that the moves apply to this robot, and reach the advisor."""
        if policy.action_spec.space != "end_effector_delta" or self.edit_limits or ranks.size() > 1:
            raise UserError("algorithm=varl needs changes of a hand's pose, the usual edit_limits and one rank.")
        if self.scripted_accuracy is not None and run.privileged_size != 8:
            raise UserError("The scripted advisor reads LIBERO's true state. Leave out algorithm.scripted_accuracy.")
        from vla_rl.progress import Helper  # the other algorithms run without its libraries

        self._helper = Helper.of(self) if self.scripted_accuracy is None else None
        super().setup(policy, run)
        self._advice = {"situations": self._rows.situations[:0], "edits": self._rows.edits[:0]}

    def state_dict(self) -> dict[str, Any]:
        """Return `OffPolicy`'s state, and the advice."""
        return super().state_dict() | {"advice": self._advice}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        super().load_state_dict(state)
        self._advice = dict(state["advice"])

    def _new_learner(self) -> Learner:
        return _Advised(self.actor, self)

    def _has_a_lead(self) -> bool:
        return super()._has_a_lead() or (self._is_advised and len(self._advice["edits"]) > 0)

    @property
    def _is_advised(self) -> bool:
        return self._rows.episodes <= self.cut_off

    def _study(self, played: Sequence[ScoredEpisode], rng: np.random.Generator) -> dict[str, float]:
        unaided = [episode for episode, _ in played if episode.helped is None]
        for episode in unaided if self._is_advised else ():
            for moment in rng.permutation(len(episode.steps))[: self.questions]:
                move = self._ask(episode, moment, rng)
                if move is not None:
                    advised = torch.zeros(1, self.actor.space.size)
                    advised[0, move // 2] = -_SIZE if move % 2 else _SIZE
                    new = {"situations": torch.tensor(episode.trace["situation"][[moment]]), "edits": advised}
                    self._advice = {name: torch.cat([self._advice[name], new[name]]) for name in new}
        assert isinstance(self._learner, _Advised)
        self._learner.advice = self._advice if self._is_advised and len(self._advice["edits"]) else None
        return {"advice": len(self._advice["edits"]), "unparsed": self._helper.usage["unparsed"] if self._helper else 0}

    def _ask(self, episode: Episode, moment: int, rng: np.random.Generator) -> int | None:
        if self._helper:
            frames = episode.images[self.actor.cameras[0]][[max(moment - 1, 0), moment]]
            return self._helper.ask("varl", read_move, frames, task=episode.instruction, moves=", ".join(MOVES))
        assert self.scripted_accuracy is not None
        right = right_move(episode.privileged[moment])
        if rng.random() < self.scripted_accuracy:
            return right
        return int(right + rng.integers(1, len(MOVES))) % len(MOVES)


class _Advised(TD3):
    advice: dict[str, Tensor] | None = None

    def _pull(self, editor: Editor) -> Tensor | float:
        if self.advice is None:
            return 0.0
        edits = editor(editor.scaler(self.advice["situations"]))
        return self._settings.advice_weight * gated_cloning(edits, self.advice["edits"], _DEVIATION).mean()


def gated_cloning(means: Tensor, advised: Tensor, deviation: float) -> Tensor:
    """Return [B]: the negative log-likelihood of the advice, or 0 where the policy follows it already."""
    is_far = (advised - means).norm(dim=-1) / deviation > _GATE
    return -torch.distributions.Normal(means, deviation).log_prob(advised).sum(-1) * is_far


def read_move(text: str) -> int:
    """Return the number of the one move that an answer names."""
    named = set(re.findall(r"[a-z]+", text.lower())) & set(MOVES)
    if len(named) != 1:
        raise ValueError(f"Name exactly one of: {', '.join(MOVES)}.")
    return MOVES.index(named.pop())


def right_move(privileged: np.ndarray) -> int:
    """Return the move towards the object, or towards its target once it is held: sideways first, and then in height."""
    is_held = privileged[1] > 0.5
    offset = privileged[5:8] if is_held else privileged[2:5]
    if np.abs(offset).max() < _ARRIVED:
        return MOVES.index("open" if is_held else "close")
    axis = int(np.abs(offset[:2]).argmax()) if np.abs(offset[:2]).max() >= _ARRIVED else 2
    return 2 * axis + int(offset[axis] < 0)
