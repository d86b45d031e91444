"""The clipped policy update that PPO and GRPO share. They differ in what they collect, and in their advantages."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl._errors import UserError, check_choice, check_count, check_flag, check_number
from vla_rl.algorithms._maths import RATIO_LEVELS, clipped_loss, loss_weights, pool_log_ratios
from vla_rl.protocols import Policy
from vla_rl.types import Episode

Scored = tuple[Episode, np.ndarray]  # and its rewards, [T]
# run(starts, repeats): `repeats` episodes from each of `starts` placements, those of one start side by side. None
# stands for an episode that has no reward: it never began, or could not be scored.
Run = Callable[[int, int], list[Scored | None]]


@dataclass(kw_only=True)
class OnPolicy(abc.ABC):
    """docs/training.md describes each setting."""

    learning_rate: float = 3e-4
    epochs: int = 4
    minibatch_size: int = 256
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = 3.0
    ratio: str = "chunk"
    temperature: float = 1.0
    length_normalised: bool = False
    max_kl: float | None = 0.1
    max_grad_norm: float = 1.0
    entropy_bonus: float = 0.0
    imitation: float = 0.0
    self_imitation: float = 0.0
    cost_limit: float | None = None
    multiplier_rate: float = 0.035

    def __post_init__(self) -> None:
        check_choice("ratio level", self.ratio, RATIO_LEVELS)
        check_flag("length_normalised", self.length_normalised)
        self._check(check_count, 1, "epochs", "minibatch_size")
        self._check(check_number, 0, "learning_rate", "clip_low", "clip_high", "entropy_bonus")
        self._check(check_number, 0, "imitation", "self_imitation", "multiplier_rate")
        self._check(check_number, 1e-6, "temperature", "max_grad_norm")
        for low, name in ((1e-6, "max_kl"), (1, "dual_clip"), (0, "cost_limit")):
            self._check_if_set(check_number, low, name)
        # The loss on a batch of demonstrations. Whoever sets `imitation` supplies it.
        self._demonstration_loss: Callable[[np.random.Generator], Tensor] | None = None

    def _check(self, check: Callable, low: float, *names: str) -> None:
        for name in names:
            check(f"algorithm.{name}", getattr(self, name), low)

    def _check_if_set(self, check: Callable, low: float, *names: str) -> None:
        self._check(check, low, *(name for name in names if getattr(self, name) is not None))

    def _bind(self, policy: Policy, truth_size: int) -> None:
        """Begin training `policy`. `truth_size` counts the numbers in the arm's state and the privileged one."""
        policy.temperature = self.temperature
        self._policy = policy
        self._optimizers = {"actor": torch.optim.Adam(policy.rl_parameters(), self.learning_rate)}
        self._multiplier = torch.tensor(0.001, dtype=torch.float64)  # Lagrange's, on the safety cost
        self._modules: dict[str, torch.nn.Module] = {"constraint": torch.nn.Module()}
        self._modules["constraint"].register_buffer("multiplier", self._multiplier)

    @abc.abstractmethod
    def _iterate(self, run: Run, iteration: int, rng: np.random.Generator) -> dict[str, float]:
        """Collect, learn, and return metrics. "signal" is the share of the data that had anything to teach."""

    def _adjust_multiplier(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """SafeVLA: cost weighs more for as long as an episode's mean is over the limit."""
        excess = np.mean([episode.costs.sum() for episode in episodes]) - (self.cost_limit or 0)
        return {"multiplier": float(self._multiplier.add_(self.multiplier_rate * excess).clamp_(min=0))}

    def _constrained(self, gains: Sequence[np.ndarray], costs: Sequence[np.ndarray]) -> list[np.ndarray]:
        weight = float(self._multiplier)
        return [(gain - weight * cost) / (1 + weight) for gain, cost in zip(gains, costs, strict=True)]

    def _update(
        self, episodes: Sequence[Episode], advantages: Sequence[np.ndarray], rng: np.random.Generator
    ) -> dict[str, float]:
        """`advantages` has one [T] array for each episode."""
        if any(episode.log_prob is None for episode in episodes):
            raise UserError(
                "These actions were not drawn by the policy itself, so they have no ratio. Train it unsteered."
            )
        trace = {name: np.concatenate([episode.trace[name] for episode in episodes]) for name in episodes[0].trace}
        old = torch.from_numpy(np.concatenate([np.asarray(episode.log_prob) for episode in episodes]))
        advantage = torch.from_numpy(np.concatenate(advantages)).float()[:, None]
        ran = (
            torch.arange(old.shape[1])
            < torch.from_numpy(np.concatenate([episode.steps for episode in episodes]))[:, None]
        )
        owner = torch.repeat_interleave(torch.tensor([len(episode.steps) for episode in episodes]))
        succeeded = torch.tensor([episode.success for episode in episodes])[owner, None] & ran
        weights = loss_weights(pool_log_ratios(old, ran, self.ratio)[1], owner, self.length_normalised)

        parts = max(round(len(old) / self.minibatch_size), 1)
        batches = [rows for _ in range(self.epochs) for rows in np.array_split(rng.permutation(len(old)), parts)]
        history: list[dict[str, float]] = []
        for rows in batches:
            score = self._policy.score({name: values[rows] for name, values in trace.items()})
            log_ratio, mask = pool_log_ratios(score.log_prob.float().cpu() - old[rows], ran[rows], self.ratio)
            ratio, entropy = log_ratio.clamp(max=20).exp(), score.entropy.cpu()[ran[rows]].mean()
            seen = ratio.detach()[mask]
            kl = float((seen - 1 - log_ratio.detach()[mask]).mean())
            if not history:
                gap = float((seen - 1).abs().max())  # before any step, sampling and scoring must agree
            elif self.max_kl is not None and kl > self.max_kl:
                break
            losses = clipped_loss(ratio, advantage[rows], self.clip_low, self.clip_high, self.dual_clip)
            loss = (losses * weights[rows]).sum() * (len(old) / len(rows)) - self.entropy_bonus * entropy
            if self.self_imitation and succeeded[rows].any():
                loss = loss - self.self_imitation * score.log_prob.cpu()[succeeded[rows]].mean()
            if self._demonstration_loss:
                loss = loss + self.imitation * self._demonstration_loss(rng).cpu()
            norm = self._step("actor", loss)
            clipped = float(((seen < 1 - self.clip_low) | (seen > 1 + self.clip_high)).float().mean())
            history.append({"kl": kl, "clipped": clipped, "entropy": entropy.item(), "grad_norm": norm})
        means = {name: float(np.mean([entry[name] for entry in history])) for name in history[0]}
        return means | {"ratio_gap": gap, "updates": len(history)}

    def _step(self, name: str, loss: Tensor) -> float:
        optimizer = self._optimizers[name]
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.max_grad_norm)
        if not norm.isfinite():
            raise UserError(
                f"The {name}'s gradient is not finite. Lower its learning rate; the checkpoints are intact."
            )
        optimizer.step()
        return float(norm)

    def _state(self) -> dict[str, Tensor]:
        state = {
            f"{name}.{key}": value
            for name, module in self._modules.items()
            for key, value in module.state_dict().items()
        }
        for name, optimizer in self._optimizers.items():
            for index, moments in optimizer.state_dict()["state"].items():
                state |= {f"{name}_adam.{index}.{key}": value for key, value in moments.items()}
        return state

    def _restore(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

        for name, module in self._modules.items():
            module.load_state_dict(under(f"{name}."))
        for name, optimizer in self._optimizers.items():
            stored = optimizer.state_dict()
            moments = {index: under(f"{name}_adam.{index}.") for index in stored["param_groups"][0]["params"]}
            optimizer.load_state_dict(stored | {"state": {index: entry for index, entry in moments.items() if entry}})
