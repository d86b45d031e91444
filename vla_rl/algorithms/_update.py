"""The clipped policy update that PPO and GRPO share. They differ in what they collect, and in their advantages."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl._distributed import collective, sharding
from vla_rl._support.errors import UserError, check_choice, check_count, check_flag, check_number
from vla_rl.algorithms._batch import Batch, microbatches
from vla_rl.algorithms._maths import RATIO_LEVELS, clipped_loss, pool_log_ratios
from vla_rl.protocols import Policy
from vla_rl.types import Episode

Scored = tuple[Episode, np.ndarray]  # and its rewards, [T]
# run(starts, repeats): `repeats` episodes from each of `starts` placements, those of one start side by side. None
# stands for an episode that has no reward: it never began, or could not be scored.
Run = Callable[[int, int], list[Scored | None]]


@dataclass(kw_only=True)
class OnPolicy(abc.ABC):
    """docs/training.md describes each setting."""

    learning_rate: float | None = None
    epochs: int = 4
    minibatch_size: int = 256
    microbatch_size: int | None = None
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
        self._check_if_set(check_count, 1, "microbatch_size")
        self._check_if_set(check_number, 0, "learning_rate")
        self._check(check_number, 0, "clip_low", "clip_high", "entropy_bonus")
        self._check(check_number, 0, "imitation", "self_imitation", "multiplier_rate")
        self._check(check_number, 1e-6, "temperature", "max_grad_norm")
        for low, name in ((1e-6, "max_kl"), (1, "dual_clip"), (0, "cost_limit")):
            self._check_if_set(check_number, low, name)
        # The parts of the loss on a batch of demonstrations. Whoever sets `imitation` supplies it.
        self._demonstration_losses: Callable[[np.random.Generator], Iterator[Tensor]] | None = None
        self._lagging = False  # whether episodes may come from earlier weights, as an arm's do

    def _check(self, check: Callable, low: float, *names: str) -> None:
        for name in names:
            check(f"algorithm.{name}", getattr(self, name), low)

    def _check_if_set(self, check: Callable, low: float, *names: str) -> None:
        self._check(check, low, *(name for name in names if getattr(self, name) is not None))

    def _bind(self, policy: Policy, truth_size: int) -> None:
        """Begin training `policy`. `truth_size` counts the numbers in the arm's state and the privileged one."""
        policy.temperature = self.temperature
        self._policy = policy
        rate = getattr(policy, "rl_learning_rate", 3e-4) if self.learning_rate is None else self.learning_rate
        self._optimizers = {"actor": torch.optim.Adam(policy.rl_parameters(), rate)}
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
        """`advantages` has one [T] array for each episode. Any number of ranks take the same steps."""
        batch, policy = Batch(episodes, advantages, self.ratio, self.length_normalised), self._policy
        spare = batch.spare_trace() if sharding.is_sharded(policy) else None
        gap = None if getattr(policy, "scores_exactly", True) and not self._lagging else self._rescore(batch)
        parts = max(round(len(batch) / self.minibatch_size), 1)
        minibatches = [rows for _ in range(self.epochs) for rows in np.array_split(rng.permutation(len(batch)), parts)]
        history: list[dict[str, float]] = []
        for rows in minibatches:
            self._optimizers["actor"].zero_grad()
            shares = np.zeros((1, 4))
            for own in microbatches(rows[batch.held[rows]], self.microbatch_size, spare is not None):
                if len(own):
                    loss, share = self._loss(batch, own, rows)
                    shares = np.r_[shares, [share]]
                else:
                    loss = 0 * policy.score(spare or {}).log_prob.sum()
                sharding.backward(policy, loss)
            shares = np.concatenate(collective.gather(shares))
            kl, clipped, entropy = shares[:, :3].sum(0).tolist()
            gap = float(shares[:, 3].max()) if gap is None else gap  # before any step, sampling and scoring must agree
            if history and self.max_kl is not None and kl > self.max_kl:
                break
            self._imitate(rng)
            sharding.sum_gradients(policy, self._optimizers["actor"].param_groups[0]["params"])
            history.append({"kl": kl, "clipped": clipped, "entropy": entropy, "grad_norm": self._step("actor")})
        means = {name: float(np.mean([entry[name] for entry in history])) for name in history[0]}
        return means | {"ratio_gap": gap or 0.0, "updates": len(history)}

    def _imitate(self, rng: np.random.Generator) -> bool:
        """Add the gradient of the loss on a batch of demonstrations. False if there are none."""
        parts = 0
        for loss in self._demonstration_losses(rng) if self._demonstration_losses else ():
            sharding.backward(self._policy, self.imitation * loss)
            parts += 1
        return bool(parts)

    def _loss(self, batch: Batch, rows: np.ndarray, minibatch: np.ndarray) -> tuple[Tensor, list[float]]:
        """These rows' share of the minibatch's loss, KL, clipped part and entropy, and the farthest ratio from 1."""
        score, size = self._policy.score(batch.trace(rows)), batch.old.shape[2]
        log_prob = score.log_prob.float().cpu()
        log_ratio, mask = pool_log_ratios(log_prob - batch.old[rows], batch.ran[rows], self.ratio)
        ratio = log_ratio.clamp(max=20).exp()
        entropy = score.entropy.cpu()[batch.ran[rows]].sum() / (batch.ran[minibatch].sum() * size)
        losses = clipped_loss(ratio, batch.advantage[rows], self.clip_low, self.clip_high, self.dual_clip)
        loss = (losses * batch.weights[rows]).sum() * (len(batch) / len(minibatch)) - self.entropy_bonus * entropy
        if self.self_imitation and (successes := batch.succeeded[minibatch].sum() * size):
            loss = loss - self.self_imitation * log_prob[batch.succeeded[rows]].sum() / successes
        seen, units = ratio.detach()[mask], batch.units[minibatch].sum()
        kl = (seen - 1 - log_ratio.detach()[mask]).sum() / units
        clipped = ((seen < 1 - self.clip_low) | (seen > 1 + self.clip_high)).sum() / units
        return loss, [float(value) for value in (kl, clipped, entropy.detach(), (seen - 1).abs().max())]

    @torch.no_grad()
    def _rescore(self, batch: Batch) -> float:
        """A draw's own log-probabilities would clip ratios that should be 1, if it came from earlier weights, or in
        bfloat16, where a cached draw and a full pass round differently.

        So the old log-probabilities come from the scoring pass. Returns how far the draws' own were from them.
        """
        gap = 0.0
        with sharding.whole(self._policy):
            for rows in microbatches(np.flatnonzero(batch.held), self.microbatch_size or self.minibatch_size):
                log_prob = self._policy.score(batch.trace(rows)).log_prob.float().cpu()
                log_ratio = pool_log_ratios(log_prob - batch.old[rows], batch.ran[rows], self.ratio)[0]
                gap, batch.old[rows] = max(gap, float(log_ratio.clamp(max=20).expm1().abs().max())), log_prob
        return max(collective.gather(gap))

    def _step(self, name: str) -> float:
        optimizer = self._optimizers[name]
        norm = float(torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.max_grad_norm))
        if not np.isfinite(norm):
            raise UserError(
                f"The {name}'s gradient is not finite. Lower its learning rate; the checkpoints are intact."
            )
        optimizer.step()
        optimizer.zero_grad()
        return norm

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

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> Iterator[tuple[str, Tensor]]:
            return ((key.removeprefix(prefix), state[key]) for key in state if key.startswith(prefix))

        for name, module in self._modules.items():
            module.load_state_dict(dict(under(f"{name}.")))
        for name, optimizer in self._optimizers.items():
            moments = {
                index: {key: sharding.place(value, parameter) for key, value in under(f"{name}_adam.{index}.")}
                for index, parameter in enumerate(optimizer.param_groups[0]["params"])
            }
            kept = {index: entry for index, entry in moments.items() if entry}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": kept})
