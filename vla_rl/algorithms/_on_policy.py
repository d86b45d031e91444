"""The clipped policy update that GRPO and PPO share. They differ in what they collect, and in their advantages."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl._adapters.policy import policy_traits
from vla_rl._distributed import collective, sharding
from vla_rl._nn.microbatch import Microbatch, microbatches
from vla_rl._settings.algorithms import OnPolicySettings
from vla_rl._support import ranks
from vla_rl._support.errors import UserError
from vla_rl.algorithms._batch import Batch, Decisions
from vla_rl.algorithms._constraint import CostConstraint
from vla_rl.algorithms._maths import MAX_LOG_RATIO, clipped_loss, kl_estimate, pool_log_ratios
from vla_rl.algorithms._optimizers import clipped_step, load_moments, moments, trained_by
from vla_rl.algorithms._reference import ReferenceWeights
from vla_rl.algorithms._trial import try_update
from vla_rl.protocols import EpisodeSource, Policy
from vla_rl.types import Episode, RunInfo

_MAX_IMPORTANCE = 2.0  # an old episode's weight is truncated, which trades a little bias for far less variance


class _Statistics(NamedTuple):
    """A pass's share of its minibatch's means, so that the shares of all passes and ranks add up."""

    kl: float = 0.0  # from the policy that the update began with
    clipped: float = 0.0
    entropy: float = 0.0
    reference_kl: float = 0.0  # from the policy that the run began with
    ratio_gap: float = 0.0  # the farthest ratio from 1: a maximum, not a share


@dataclass(kw_only=True)
class OnPolicy(OnPolicySettings, abc.ABC):
    """The base of `GRPO` and `PPO`. After `setup`, it has `policy` and `optimizer`.

    To change the objective, override `surrogate_loss`. To add to it, override `extra_loss`.
    """

    def setup(self, policy: Policy, run: RunInfo) -> None:
        """Begin training `policy`."""
        policy.temperature = self.temperature
        self.policy = policy
        self._run = run
        rate = policy_traits(policy).learning_rate if self.learning_rate is None else self.learning_rate
        self.optimizer = torch.optim.Adam(policy.rl_parameters(), rate)
        self._constraint = CostConstraint(self.cost_limit or 0, self.multiplier_rate)
        self._reference = ReferenceWeights(policy.rl_parameters()) if self.kl_penalty else None
        sizes = [size for size in (self.microbatch_size, run.microbatch_limit) if size]
        self._microbatch = Microbatch(min(sizes, default=None), "algorithm.microbatch_size")

        # What `state_dict` holds, by the prefixes of its tensors.
        self._modules: dict[str, nn.Module] = {"constraint": self._constraint}
        self._optimizers: dict[str, torch.optim.Optimizer] = {"actor": self.optimizer}

        self.update_seconds: float | None = None  # for each decision collected
        if run.trial:
            most_rows = math.ceil(self.minibatch_size / ranks.size())
            with torch.random.fork_rng([]):
                self.update_seconds = self.epochs * try_update(policy, run.trial, self._microbatch, most_rows)

    @property
    def rows_per_pass(self) -> int | None:
        """`microbatch_size`, or the size that was found to fit."""
        return self._microbatch.size

    @abc.abstractmethod
    def iterate(self, source: EpisodeSource) -> dict[str, float]:
        """Collect episodes, learn from them, and return metrics."""

    def update(
        self, episodes: Sequence[Episode], advantages: Sequence[np.ndarray], rng: np.random.Generator
    ) -> dict[str, float]:
        """Take clipped steps on these episodes, and return metrics. `advantages` has an array [T] for each.

        Any number of ranks take the same steps.
        """
        batch = Batch(episodes, advantages, self.ratio, self.length_normalised)
        spare_trace = batch.spare_trace() if sharding.is_sharded(self.policy) else None
        ratio_gap = None
        if self._run.lagging or not policy_traits(self.policy).scores_exactly:
            ratio_gap = self._rescore(batch)
        if self._reference:
            with self._reference.in_place():
                batch.reference_log_prob = self._log_probs(batch)

        steps: list[dict[str, float]] = []
        for rows in self._minibatches(batch, rng):
            found = self._gradient(batch, rows, spare_trace, rng)
            if ratio_gap is None:  # before the first step, sampling and scoring must agree
                ratio_gap = found.ratio_gap
            if steps and self.max_kl is not None and found.kl > self.max_kl:
                self.optimizer.zero_grad()
                break
            step = {"kl": found.kl, "clipped": found.clipped, "entropy": found.entropy, "grad_norm": self._step()}
            if self._reference:
                step["reference_kl"] = found.reference_kl
            steps.append(step)
        means = {name: float(np.mean([step[name] for step in steps])) for name in steps[0]}
        return means | {"ratio_gap": ratio_gap or 0.0, "updates": len(steps)}

    def surrogate_loss(self, decisions: Decisions) -> Tensor:
        """Return the policy-gradient loss [N, U], one for each of `decisions.ratio`."""
        return clipped_loss(decisions.ratio, decisions.advantage, self.clip_low, self.clip_high, self.dual_clip)

    def extra_loss(self, decisions: Decisions) -> Tensor | None:
        """Return a loss [N] of your own, or None. Its mean over the minibatch is added to the objective."""
        return None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the optimisers' moments, and the weights of everything but the policy."""
        state = {}
        for name, module in self._modules.items():
            state.update(module.state_dict(prefix=f"{name}."))
        for name, optimizer in self._optimizers.items():
            state.update(moments(optimizer, f"{name}_adam."))
        if self._reference:
            state.update({f"reference.{index}": weight for index, weight in enumerate(self._reference.weights)})
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from what `state_dict` returned."""
        for name, module in self._modules.items():
            module.load_state_dict({key: state[f"{name}.{key}"] for key in module.state_dict()})
        for name, optimizer in self._optimizers.items():
            load_moments(optimizer, state, f"{name}_adam.")
        if self._reference:
            for index, weight in enumerate(self._reference.weights):
                weight.copy_(sharding.place(state[f"reference.{index}"], weight))

    def _without_update(self, rng: np.random.Generator) -> None:
        """An arm's episodes are dear, so its demonstrations and takeovers teach even when no episode does."""
        if not self._run.lagging:
            return
        for _ in range(self.epochs):
            if self._imitate(rng):
                self._step()

    def _minibatches(self, batch: Batch, rng: np.random.Generator) -> list[np.ndarray]:
        minibatches = []
        for _ in range(self.epochs):
            if self.minibatch_episodes:
                minibatches += batch.split_episodes(self.minibatch_episodes, rng)
            else:
                minibatches += batch.split_decisions(self.minibatch_size, rng)
        return minibatches

    def _gradient(
        self, batch: Batch, minibatch: np.ndarray, spare_trace: dict[str, np.ndarray] | None, rng: np.random.Generator
    ) -> _Statistics:
        """Accumulate this rank's part of the minibatch's gradient, and return the statistics of all ranks."""
        own_rows = minibatch[batch.held[minibatch]]
        sharded = spare_trace is not None
        rng_state = rng.bit_generator.state

        def accumulate() -> list[_Statistics]:
            self.optimizer.zero_grad()
            rng.bit_generator.state = rng_state  # a second try must draw the demonstrations that other ranks drew
            shares = [_Statistics()]
            for rows in microbatches(own_rows, self._microbatch.size, in_step=sharded):
                if len(rows):
                    loss, share = self._loss(batch, rows, minibatch)
                    shares.append(share)
                else:
                    loss = 0 * self.policy.score(spare_trace or {}).log_prob.sum()
                sharding.backward(self.policy, loss)
            self._imitate(rng)
            return shares

        own_shares = self._microbatch.run(accumulate, len(own_rows), can_retry=not sharded)
        shares = np.concatenate(collective.gather(np.array(own_shares)))
        return _Statistics(*shares.sum(0).tolist())._replace(ratio_gap=_Statistics(*shares.max(0).tolist()).ratio_gap)

    def _loss(self, batch: Batch, rows: np.ndarray, minibatch: np.ndarray) -> tuple[Tensor, _Statistics]:
        """Return these rows' share of the minibatch's loss, and of its statistics."""
        trace = batch.trace(rows)
        score = self.policy.score(trace)
        log_prob = score.log_prob.float().cpu()
        old_log_prob = batch.old_log_prob[rows]
        executed = batch.executed[rows]
        log_ratio, counted = pool_log_ratios(log_prob - old_log_prob, executed, self.ratio)
        ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
        decisions = Decisions(
            trace, log_prob, old_log_prob, score.entropy.cpu(), ratio, batch.advantage[rows], executed
        )

        action_size = log_prob.shape[2]
        numbers = batch.executed[minibatch].sum() * action_size  # executed, in the whole minibatch
        entropy = decisions.entropy[executed].sum() / numbers
        surrogate = (self.surrogate_loss(decisions) * batch.weights[rows]).sum() * (len(batch) / len(minibatch))
        loss = surrogate - self.entropy_bonus * entropy

        numbers_in_successes = batch.executed_in_success[minibatch].sum() * action_size
        if self.self_imitation and numbers_in_successes:
            loss = loss - self.self_imitation * log_prob[batch.executed_in_success[rows]].sum() / numbers_in_successes

        reference_kl = torch.zeros(())
        if batch.reference_log_prob is not None:
            reference_kl = kl_estimate(batch.reference_log_prob[rows] - log_prob)[executed].sum() / numbers
            loss = loss + self.kl_penalty * reference_kl

        extra = self.extra_loss(decisions)
        if extra is not None:
            if not isinstance(extra, Tensor) or extra.shape != (len(rows),):
                raise UserError(f"{type(self).__name__}.extra_loss must return a tensor [N]: a loss for each decision.")
            loss = loss + extra.cpu().sum() / len(minibatch)

        ratios = ratio.detach()[counted]
        ratios_in_minibatch = batch.counted[minibatch].sum()
        outside = (ratios < 1 - self.clip_low) | (ratios > 1 + self.clip_high)
        return loss, _Statistics(
            kl=float((ratios - 1 - log_ratio.detach()[counted]).sum() / ratios_in_minibatch),
            clipped=float(outside.sum() / ratios_in_minibatch),
            entropy=float(entropy.detach()),
            reference_kl=float(reference_kl.detach()),
            ratio_gap=float((ratios - 1).abs().max()),
        )

    def _imitate(self, rng: np.random.Generator) -> bool:
        """Add the gradient of the loss on one batch of demonstrations. Return False if there are none."""
        if not self.imitation or self._run.imitation_losses is None:
            return False
        any_part = False
        for loss in self._run.imitation_losses(rng):
            sharding.backward(self.policy, self.imitation * loss)
            any_part = True
        return any_part

    def _rescore(self, batch: Batch) -> float:
        """Take the old log-probabilities from `score`, and return how far the draws' own ratios were from 1.

        A draw's own would clip ratios that should be 1, if it came from earlier weights, or in bfloat16, where a
        cached draw and a full pass round differently.
        """
        log_prob = self._log_probs(batch)
        log_ratio = pool_log_ratios(log_prob - batch.old_log_prob, batch.executed, self.ratio).log_ratio
        batch.old_log_prob = log_prob
        if self._run.lagging:  # these actions were drawn more or less often than the present weights would draw them
            batch.weights = batch.weights * log_ratio.exp().clamp(max=_MAX_IMPORTANCE)
        gap = float(log_ratio.clamp(max=MAX_LOG_RATIO).expm1().abs().max())
        return max(collective.gather(gap))

    @torch.no_grad()
    def _log_probs(self, batch: Batch) -> Tensor:
        """Return [N, K, A] under the present weights. Other ranks' rows keep their old values."""
        log_prob = batch.old_log_prob.clone()
        own_rows = np.flatnonzero(batch.held)

        def score_all() -> None:
            for rows in microbatches(own_rows, self._microbatch.size or self.minibatch_size):
                log_prob[rows] = self.policy.score(batch.trace(rows)).log_prob.to(log_prob)

        with sharding.whole(self.policy):
            self._microbatch.run(score_all, min(len(own_rows), self.minibatch_size))
        return log_prob

    def _step(self) -> float:
        sharding.sum_gradients(self.policy, trained_by(self.optimizer))
        return clipped_step(self.optimizer, self.max_grad_norm, "policy")
