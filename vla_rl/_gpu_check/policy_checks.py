"""The checks that every model goes through."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl._gpu_check import hardware
from vla_rl._gpu_check.models import Model, advantages_of, draw_episodes, joined_trace, log_probs, observe
from vla_rl._gpu_check.plan import Outcome, Unavailable
from vla_rl._support.memory import free_memory
from vla_rl.algorithms import GRPO
from vla_rl.checkpoint import save_policy
from vla_rl.policies import BasePolicy
from vla_rl.types import Episode, Observation, RunInfo, Sample

UPDATES = 10
_FULL_ROWS = 32  # in a timed batch, and in a minibatch
_LEARNING_RATE = 2e-6  # a step of this size is lost on a weight that is rounded to bfloat16
# The distance from the CPU's numbers, as a share of the distance that another scene makes.
_ERROR_LIMIT = 0.25
_KL_LIMIT = 0.01  # between the distributions that `sample` and `score` see, for each number of an action
_SPEED_LIMITS = {"acting": 0.7, "update": 0.5}  # as a share of the plain loop's speed


class PolicyChecks:
    """One model on one device. Each name in `plan.MODEL_CHECKS` is a method."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self._device = device
        self._rows = _FULL_ROWS if model.full_size else 4

    def agrees_with_cpu(self) -> Outcome:
        """Compare log-probabilities and greedy actions with those of the same weights in float32 on the CPU."""
        policy = self._policy
        needed = 5 * sum(parameter.numel() for parameter in policy.parameters())  # float32, and room to compute
        if needed > free_memory():
            raise Unavailable(f"The CPU's copy needs {needed / hardware.GIB:.0f} GiB of free host memory.")
        reference = self.model.open(torch.device("cpu"), "float32", **self.model.plain)
        scene = observe(policy, [0])
        other_scene = dataclasses.replace(observe(policy, [1]), keys=scene.keys)
        drawn = reference.sample(scene, greedy=False)

        def log_prob_distance(obs: Observation) -> float:
            trace = policy.sample(obs, greedy=False).trace | {"choice": drawn.trace["choice"]}
            return float(np.abs(log_probs(policy, trace) - drawn.log_prob).mean())

        errors = {"log_prob": _share(log_prob_distance(scene), log_prob_distance(other_scene))}
        if not self.model.draws_tokens:
            actions = reference.sample(scene, greedy=True).actions

            def action_distance(obs: Observation) -> float:
                # The median, since rounding may flip a gripper that is only open or closed.
                return float(np.median(np.abs(policy.sample(obs, greedy=True).actions - actions)))

            errors["actions"] = _share(action_distance(scene), action_distance(other_scene))
        worst = float(np.max(list(errors.values())))
        detail = f"it differs from the CPU by {worst:.1%} of what another scene changes (limit {_ERROR_LIMIT:.0%})"
        return Outcome(worst < _ERROR_LIMIT, detail, {f"{name}_error": error for name, error in errors.items()})

    def ratios_start_at_1(self) -> Outcome:
        """Check that, with unchanged weights, an update clips nothing and scores draws as they were drawn."""
        episodes = draw_episodes(self._policy, 6)
        metrics = self._update(self._algorithm(learning_rate=0.0, microbatch_size=4), episodes)
        drawn = np.concatenate([np.asarray(episode.log_prob) for episode in episodes])
        log_ratio = log_probs(self._policy, joined_trace(episodes)) - drawn
        draw_kl = float(np.mean(np.expm1(log_ratio) - log_ratio))
        figures = {name: metrics[name] for name in ("clipped", "kl", "ratio_gap")}
        detail = (
            f"{metrics['clipped']:.1%} of ratios are clipped; the KL divergence is {metrics['kl']:.1g} in the update, "
            f"and {draw_kl:.1g} from the draws (limit {_KL_LIMIT})"
        )
        passed = metrics["clipped"] == 0 and metrics["kl"] < _KL_LIMIT and draw_kl < _KL_LIMIT
        return Outcome(passed, detail, {**figures, "draw_kl": draw_kl})

    def updates(self) -> Outcome:
        """Check that updates make the draws with a positive advantage likelier than those with a negative one."""
        gain = self._trained_gain
        detail = f"{UPDATES} updates moved log-probabilities by {gain:.3g} in the advantages' direction"
        return Outcome(gain > 0, detail, {"log_prob_gain": gain})

    def save_and_load(self) -> Outcome:
        """Check that the loaded checkpoint draws exactly what the trained policy draws."""
        if self._trained_gain == 0:
            return Outcome(False, "training changed nothing, so there is nothing to compare")
        obs = observe(self._policy, [10, 11])
        with tempfile.TemporaryDirectory(dir=self.model.scratch) as name:
            folder = Path(name)
            save_policy(self._policy, folder)
            size = sum(path.stat().st_size for path in folder.rglob("*"))
            loaded = self.model.load(folder, self._device)
        difference = float(np.abs(_behaviour(loaded, obs) - _behaviour(self._policy, obs)).max())
        detail = (
            f"after {UPDATES} updates, the loaded policy's actions and log-probabilities differ by {difference:.3g}"
        )
        return Outcome(difference == 0, detail, {"difference": difference, "checkpoint_gib": size / hardware.GIB})

    def speed(self) -> Outcome:
        """Time acting and an update, each beside a plain eager loop on the same batch."""
        speeds = {**self._time_acting(), **self._time_update()}
        if self._device.type != "cuda":
            raise Unavailable("The loops ran, but their speed means nothing without a GPU.")
        outcome = compare_speeds(speeds)
        outcome.figures["rows"] = self._rows
        outcome.figures["parameters"] = sum(parameter.numel() for parameter in self._policy.parameters())
        return outcome

    def out_of_memory(self) -> Outcome:
        """Check that an update goes on when, in mid-run, its microbatch no longer fits."""
        episodes = draw_episodes(self._policy, 16)
        algorithm = self._algorithm(learning_rate=0.0, microbatch_size=2)
        self._update(algorithm, episodes[:2])  # Adam makes its state in the first step
        least = hardware.memory_needed(lambda: self._update(algorithm, episodes[:2]), self._device)
        algorithm = self._algorithm(learning_rate=0.0)
        expected = self._update(algorithm, episodes)["grad_norm"]
        most = hardware.memory_needed(lambda: self._update(algorithm, episodes), self._device)
        if most < 1.02 * least:
            raise Unavailable("A larger microbatch needs no more memory here, so none can be made to fail.")
        limit = (least + most) // 2
        with hardware.memory_limit(limit, self._device):
            found = self._update(algorithm, episodes)["grad_norm"]
        error = _share(abs(found - expected), expected)
        detail = f"with {limit / most:.0%} of the memory that it had, the gradient's norm differs by {error:.1%}"
        return Outcome(error < 0.1, detail, {"limit_gib": limit / hardware.GIB, "gradient_error": error})

    @functools.cached_property
    def _policy(self) -> BasePolicy:
        hardware.release_memory()  # of the model before this one
        policy = self.model.open(self._device, **self.model.tuning)
        policy.prepare_training()
        return policy

    @functools.cached_property
    def _trained_gain(self) -> float:
        """Train the policy, once. The result is the mean change in a draw's log-probability, times its advantage."""
        episodes = draw_episodes(self._policy, 4)
        trace = joined_trace(episodes)
        before = log_probs(self._policy, trace)
        # A small model has too few weights for such small steps to show through bfloat16's rounding.
        algorithm = self._algorithm(learning_rate=_LEARNING_RATE if self.model.full_size else 1e-4)
        for _ in range(UPDATES):
            self._update(algorithm, episodes)
        changes = (log_probs(self._policy, trace) - before).sum((1, 2))
        return float(np.mean(changes * np.concatenate(advantages_of(episodes))))

    def _algorithm(self, trial: Sample | None = None, **settings: Any) -> GRPO:
        """With a `trial` draw, it finds the largest microbatch that fits, as `train` has it do."""
        algorithm = GRPO(epochs=1, ratio="token", minibatch_size=_FULL_ROWS, **settings)
        algorithm.setup(self._policy, RunInfo(trial=trial))
        return algorithm

    def _update(self, algorithm: GRPO, episodes: list[Episode]) -> dict[str, float]:
        return algorithm.update(episodes, advantages_of(episodes), np.random.default_rng(0))

    def _time_acting(self) -> dict[str, hardware.Speed]:
        """The plain loop runs the checkpoint as it was published: no adapter, no CUDA graph, no float32 copies."""
        obs = observe(self._policy, range(self._rows))

        def time(policy: BasePolicy) -> hardware.Speed:
            return hardware.measure(lambda: policy.sample(obs, greedy=False), self._rows, self._device)

        acting = time(self._policy)
        held = torch.cuda.memory_allocated() / hardware.GIB  # by the trained policy, which stays on the device
        plain = time(self.model.open(self._device, **self.model.plain))
        hardware.release_memory()
        return {"acting": acting, "plain_acting": plain._replace(peak_gib=plain.peak_gib - held)}

    def _time_update(self) -> dict[str, hardware.Speed]:
        """The plain loop is a policy gradient with no ratio: score, backward and Adam, four decisions at a time."""
        episodes = draw_episodes(self._policy, self._rows)
        trial = self._policy.sample(observe(self._policy, [0, 1]), greedy=False)
        algorithm = self._algorithm(trial, learning_rate=0.0)
        update = hardware.measure(functools.partial(self._update, algorithm, episodes), self._rows, self._device)
        del algorithm
        hardware.release_memory()
        optimizer = torch.optim.Adam(self._policy.rl_parameters(), lr=0.0)

        def plain_update() -> None:
            for first in range(0, len(episodes), 4):
                self._policy.score(joined_trace(episodes[first : first + 4])).log_prob.mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return {"update": update, "plain_update": hardware.measure(plain_update, self._rows, self._device)}


def compare_speeds(speeds: dict[str, hardware.Speed]) -> Outcome:
    """Return whether `acting` and `update` keep up with `plain_acting` and `plain_update`."""
    passed = True
    parts = []
    for name, limit in _SPEED_LIMITS.items():
        ours = speeds[name]
        plain = speeds[f"plain_{name}"]
        passed &= ours.per_second >= limit * plain.per_second
        parts.append(
            f"{name}: {ours.per_second:.1f} decisions/s in {ours.peak_gib:.1f} GiB, "
            f"and the plain loop {plain.per_second:.1f} in {plain.peak_gib:.1f}"
        )
    return Outcome(passed, "; ".join(parts), {name: speed._asdict() for name, speed in speeds.items()})


def _behaviour(policy: BasePolicy, obs: Observation) -> np.ndarray:
    """Greedy actions, drawn actions and their log-probabilities, in one vector."""
    drawn = policy.sample(obs, greedy=False)
    parts = (policy.sample(obs, greedy=True).actions, drawn.actions, drawn.log_prob)
    return np.concatenate([np.ravel(np.asarray(part)) for part in parts])


def _share(part: float, whole: float) -> float:
    """Where there is nothing to compare with, the result fails every limit."""
    return part / whole if whole > 0 else float("inf")
