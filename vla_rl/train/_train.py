"""Improve a policy by RL: score it, iterate, keep the best on reserved placements, and score that."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl import assess, checkpoint
from vla_rl._distributed import sharding
from vla_rl._learning._experience import Experience, demonstrations, exploitation
from vla_rl._nn.noise import seeded
from vla_rl._output.report import Report
from vla_rl._output.runs import CONFIG, check_unused, write_result
from vla_rl._output.tracking import Tracker, check_trackers
from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, check_choice, check_count, check_flag
from vla_rl._support.files import exclusive, read_json
from vla_rl._support.stats import describe, describe_difference, outcomes, paired
from vla_rl.algorithms import OnPolicy
from vla_rl.curriculum import Curriculum
from vla_rl.evaluate import MakeEnv, add_video, evaluation_specs, play, protocol_record, summarise
from vla_rl.evaluate._films import Env
from vla_rl.policies import SETTINGS, BasePolicy, Mini
from vla_rl.protocols import Reward
from vla_rl.rollout import check_fit
from vla_rl.sim.gym import GymEnv
from vla_rl.types import Episode, EpisodeSpec, on_host

_AUDITS = ("require", "warn", "skip")
_PANELS: dict[str, Sequence[str]] = {
    "Success": ("validation_success", "sampled_success"),
    "Best progress in an episode": ("validation_progress", "sampled_progress"),
    "Return": ("return",),
    "Safety cost": ("validation_cost", "cost", "multiplier"),
    "Size of the update": ("kl", "clipped"),
    "Critic": ("explained_variance",),
}


def train(
    policy: BasePolicy,
    make_env: MakeEnv,
    out: str | os.PathLike,
    *,
    algorithm: OnPolicy,
    reward: Reward,
    curriculum: Curriculum | None = None,
    demos: str | os.PathLike | None = None,
    audit: str = "require",
    iterations: int = 50,
    patience: int | None = 3,
    validate_every: int = 5,
    validation_episodes: int = 32,
    episodes: int | None = None,
    seed: int = 0,
    shard: bool = False,
    resume: bool = False,
    trackers: Sequence[str] = (),
) -> dict[str, Any]:
    """Write the best policy to `out`/checkpoint and the last to `out`/latest, and return the result.

    `episodes` and `validation_episodes` are for each task. With `resume`, `policy` takes the weights of `out`/latest.
    """
    out = Path(out)
    counts = {"iterations": iterations, "validate_every": validate_every, "validation_episodes": validation_episodes}
    for name, value in (counts | {"patience": 1 if patience is None else patience}).items():
        check_count(name, value)
    check_count("seed", seed, 0, 2**32 - 1)
    check_flag("shard", shard)
    check_trackers(trackers)
    check_choice("audit", audit, _AUDITS)
    if not isinstance(policy, BasePolicy):
        raise UserError(
            "Only a policy that can score its own draws can be trained, and no steered one. Give a checkpoint."
        )
    if bool(demos) != bool(algorithm.imitation):
        raise UserError("demos=PATH and algorithm.imitation, the weight of the loss on them, go together. Give both.")
    getattr(reward, "bind", lambda algorithm: None)(algorithm)
    if not resume:
        check_unused(out, CONFIG)
    with ExitStack() as stack:
        if ranks.leads():
            stack.enter_context(exclusive(out / "latest", wait=False))
        env = stack.enter_context(closing(make_env()))
        check_fit(env, policy)
        repeats = hasattr(algorithm, "group_size") or (curriculum and curriculum.starts)
        if repeats and isinstance(env, GymEnv) and env.why_starts_differ:
            raise UserError(
                f"GRPO compares episodes from one start, and a curriculum returns to starts, but {env.tasks[0].name} "
                f"cannot repeat one: {env.why_starts_differ}. Use algorithm=ppo, with no curriculum."
            )
        policy.prepare_training()
        if shard:
            sharding.shard(policy)
        if demos:
            losses = demonstrations(demos, policy, algorithm.microbatch_size, out)
            algorithm._demonstration_losses = stack.enter_context(losses)
        run = _Run(policy, env, out, algorithm, reward, curriculum, seed)
        official, reserved = (
            evaluation_specs(env, "official", episodes),
            evaluation_specs(env, "reserved", validation_episodes),
        )
        if audit != "skip" and ranks.leads():
            _audit(reward, make_env, env, out / "audit", audit == "require")
        run.begin(resume, official)
        with closing(Tracker(out, trackers, run.state["metrics"])) as tracker:
            for iteration in range(len(tracker.rows), iterations + 1):
                started = time.monotonic()
                metrics = run.learn(iteration) if iteration else {}
                if iteration % validate_every == 0 or iteration == iterations:
                    metrics |= run.validate(iteration, reserved)
                tracker.log(
                    metrics | {"episodes": run.state["episodes"], "seconds": time.monotonic() - started}, iteration
                )
                if warning := exploitation(tracker.rows):
                    run.state["warning"] = f"By iteration {iteration}, {warning}"
                    say(f"Warning: {warning}")
                run.save(tracker.rows)
                shown = [
                    f"{name.replace('_', ' ')} {metrics[name]:.0%}"
                    for name in _PANELS["Success"][::-1]
                    if name in metrics
                ]
                say(f"Iteration {iteration}/{iterations}, {run.state['episodes']} episodes: {', '.join(shown)}")
                if patience and iteration >= min(patience, iterations):
                    _check_signal(tracker.rows[1:])
        return run.finish(official)


def untrained_mini(env: GymEnv, settings: dict[str, Any], seed: int, device: str) -> Mini:
    """For a simulator whose reward can teach from nothing. Its state is scaled by a few random moves."""
    check_count("seed", seed, 0, 2**32 - 1)
    for key in settings:
        check_choice("key", f"policy.{key}", [f"policy.{name}" for name in SETTINGS])
    moves = np.random.default_rng(seed).uniform(-1, 1, (20, env.num_envs, env.action_spec.size))
    observations = [env.reset(seed=seed)[0], *(env.step(move)[0] for move in moves)]
    states = np.concatenate([on_host(obs["state"]) for obs in observations])
    shape = {"cameras": env.cameras, "image_size": env.simulator["image_size"], "state_size": states.shape[1]}
    shape |= {"action_spec": env.action_spec, "head": "gaussian", "horizon": 1}
    with seeded(seed):
        policy = Mini([env.tasks[0].instruction], **shape | settings)
    policy.fit_scaling(states, np.outer([-1, 1], np.ones(env.action_spec.size)))
    return policy.to(checkpoint.resolve_device(device))


class _Run:
    """All randomness derives from the seed and the iteration, so a resumed run equals an unbroken one."""

    def __init__(
        self,
        policy: BasePolicy,
        env: Env,
        out: Path,
        algorithm: OnPolicy,
        reward: Reward,
        curriculum: Curriculum | None,
        seed: int,
    ) -> None:
        self._policy, self._env, self._out = policy, env, out
        self._algorithm, self._reward, self._curriculum, self._seed = algorithm, reward, curriculum, seed
        self.state: dict[str, Any] = {"metrics": [], "episodes": 0, "best": None, "before": None}
        self.state |= {"outcomes": {}, "warning": None}

    def begin(self, resume: bool, official: list[EpisodeSpec]) -> None:
        obs, info = self._env.reset(options={"placement": 0})
        with torch.random.fork_rng([]):
            torch.manual_seed(self._seed)
            self._algorithm._bind(self._policy, obs["state"].shape[1] + info["privileged"].shape[1])
        self._policy.trained_on = self._env.scene
        latest = self._out / "latest" / checkpoint.FILE
        if resume and latest.exists():
            header, tensors = checkpoint.read(latest)
            checkpoint.restore(self._policy, tensors)
            self._algorithm._restore(tensors.under(checkpoint.TRAINER))
            self.state = header["trainer"] or self.state
        else:
            self.save([])
        if self.state["before"] is None:
            played = play(self._env, self._policy, official, "Scoring before RL")
            before = self.state["before"] = summarise(played)
            # The report films a start that went from failure to success, and which one is known only at the end.
            failed = [index for index, episode in enumerate(played) if not episode.success][:8] or [0]
            self.state["films"] = {str(index): played[index].executed.tolist() for index in failed}
            self.save([])
            say(f"Before RL: {describe(before)}")

    def save(self, metrics: list[dict[str, Any]]) -> None:
        self.state["metrics"] = metrics
        checkpoint.write(self._policy, self._out / "latest", self._algorithm._state(), self.state)

    def learn(self, iteration: int) -> dict[str, float]:
        parts = (self._env, self._policy, self._reward, self._curriculum, self.state["outcomes"])
        experience = Experience(*parts, self._seed, iteration)
        with seeded(self._seed, iteration, ranks.rank()):  # a flow's imitation loss draws noise
            metrics, sampled = self._algorithm._iterate(experience, iteration, experience.rng), experience.episodes
        if experience.returns:
            metrics |= {
                "return": float(np.mean(experience.returns)),
                "unscored": len(sampled) - len(experience.returns),
            }
        score = summarise(sampled)
        self.state["episodes"] += len(sampled)
        if score["diverged"]:
            say(f"Warning: the simulation diverged in {score['diverged']} episodes. They count as failures.")
        metrics |= {"sampled_success": score["rate"], "sampled_progress": score["mean_progress"]}
        return metrics | {"cost": score["mean_cost"], "diverged": score["diverged"]}

    def validate(self, iteration: int, reserved: list[EpisodeSpec]) -> dict[str, float]:
        score = summarise(play(self._env, self._policy, reserved, "Validating"))
        limit = self._algorithm.cost_limit
        rank = [0 if limit is None else min(limit - score["mean_cost"], 0), score["rate"], score["mean_progress"]]
        if self.state["best"] is None or rank >= self.state["best"]["rank"]:
            self.state["best"] = {"rank": rank, "iteration": iteration}
            checkpoint.save_policy(self._policy, self._out / "checkpoint")
        keys = {"success": "rate", "progress": "mean_progress", "cost": "mean_cost"}
        return {f"validation_{name}": score[key] for name, key in keys.items()}

    def finish(self, official: list[EpisodeSpec]) -> dict[str, Any]:
        checkpoint.restore(self._policy, checkpoint.read(self._out / "checkpoint" / checkpoint.FILE)[1])
        played = play(self._env, self._policy, official, "Scoring after RL")
        before, after = self.state["before"], summarise(played)
        earlier = outcomes(before)
        rows = [row for row in self.state["metrics"] if "validation_success" in row]
        curve = [[row["episodes"], row["validation_success"]] for row in rows]
        result = {
            "before": before,
            "after": after,
            "gain": paired([episode.success for episode in played], earlier),
            "best_iteration": self.state["best"]["iteration"],
            "training_episodes": self.state["episodes"],
            "curve": curve,
            "mean_success": float(np.mean([success for _, success in curve])),
            "warning": self.state["warning"],
            "seed": self._seed,
            "ranks": ranks.size(),
            "protocol": protocol_record(self._env, official, played, "official", greedy=True),
        }
        lines = {
            "Before RL": describe(before),
            "After RL": describe(after),
            "Change": describe_difference(result["gain"]),
        }
        say("\n".join(f"{name}: {text}" for name, text in lines.items()) + f"\n{result['protocol']['summary']}")

        self._report(result, lines, official, played, earlier)
        return write_result(self._out, "train", result)

    def _report(
        self,
        result: dict[str, Any],
        lines: dict[str, str],
        official: list[EpisodeSpec],
        played: list[Episode],
        earlier: list[bool],
    ) -> None:
        tasks = self._env.scene["tasks"]
        report = Report(f"{type(self._algorithm).__name__} on {tasks[0] if len(tasks) == 1 else f'{len(tasks)} tasks'}")
        report.table(["", "Success on starts never trained on"], list(lines.items()))
        chosen = f"The checkpoint of iteration {result['best_iteration']} was chosen on reserved placements."
        report.paragraph(f"{result['protocol']['summary']} {chosen}")
        if result["warning"]:
            report.paragraph(f"Warning: {result['warning']}")
        films = self.state["films"]
        shown = max(map(int, films), key=lambda index: played[index].success)
        filmed = Report("")
        for label, actions, success in (
            ("Before", films[str(shown)], earlier[shown]),
            ("After", played[shown].executed, played[shown].success),
        ):
            add_video(
                filmed, self._env, official[shown], np.array(actions), f"{label} ({'succeeds' if success else 'fails'})"
            )
        report.append("A start that failed before, if any did", filmed)
        report.heading("Curves")
        report.curves(self.state["metrics"], _PANELS, x="episodes")
        report.details("Protocol", result["protocol"])
        report.write(self._out)


def _audit(reward: Reward, make_env: MakeEnv, env: Env, out: Path, required: bool) -> None:
    """Try a learned model in this run's own scene, at its image size, on the checks that the reward rests on."""
    model, needs = getattr(reward, "model", None), getattr(reward, "_needs", None)
    if model is None or needs == ():
        return
    if isinstance(env, GymEnv):
        cause = "reward's model is not audited: that needs LIBERO's expert. `vla-rl progress audit data=` can try it"
        if required:
            raise UserError(f"The {cause}; then set audit=warn.")
        return say(f"Warning: the {cause}.")
    if not (out / "result.json").exists():
        shutil.rmtree(out, ignore_errors=True)  # the remains of an audit that was stopped

        def own_scene(**settings: Any) -> Any:
            return make_env(**settings | {"image_size": env.simulator["image_size"], "max_steps": None})

        assess.audit(model, out, make_env=own_scene, examples=getattr(reward, "examples", None))
    checks = read_json(out / "result.json", "Delete its folder.")["checks"]
    if faults := [
        check["fault"] for name, check in checks.items() if check["passed"] is False and name in (needs or checks)
    ]:
        cause = f"reward's model fails its audit: {'; '.join(faults)}. See {out / 'report.html'}."
        if required:
            raise UserError(f"The {cause} Fit it on this scene, or set audit=warn.")
        say(f"Warning: the {cause}")


def _check_signal(rows: list[dict[str, Any]]) -> None:
    if any(row["signal"] for row in rows):
        return
    if all(row["sampled_success"] == 1 for row in rows):
        remedy = "every episode succeeded. Choose a harder setting, such as env.shift or env.perturb"
    else:
        remedy = "it may never succeed. Check that it was cloned for these tasks, try reward=stage, or raise patience"
    raise UserError(f"No reward variance in {len(rows)} iterations, so there is nothing to learn from: {remedy}.")
