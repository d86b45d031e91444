"""`vla-rl train`: score the policy, learn, and score the best checkpoint."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._distributed import collective
from vla_rl._learning import Learner, Validation, audit_reward, learn
from vla_rl._output.journal import Journal
from vla_rl._output.runs import CONFIG, check_unused
from vla_rl._output.tracking import check_trackers
from vla_rl._settings.data import Data
from vla_rl._settings.fields import checked
from vla_rl._settings.train import TrainSettings
from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import plain_if_full, remove_scratch
from vla_rl._support.signals import sigterm_as_ctrl_c
from vla_rl._support.stats import describe, outcomes, paired
from vla_rl.curriculum import Curriculum
from vla_rl.evaluate import MakeEnv, evaluation_specs, play, protocol_record, summarise
from vla_rl.protocols import Algorithm, Policy, Reward
from vla_rl.rollout import SavedEpisodes, check_fit, first_observation
from vla_rl.train._forecast import forecast
from vla_rl.train._report import keep_for_film, score_lines, write_report
from vla_rl.train._source import SimulatorSource
from vla_rl.types import Episode, EpisodeSpec

_BEFORE_THE_FIRST_SAVE = ("audit", "latest")  # what a run may have written by then


@checked(TrainSettings)
def train(
    policy: Policy,
    make_env: MakeEnv,
    out: str | os.PathLike,
    *,
    algorithm: Algorithm,
    reward: Reward,
    curriculum: Curriculum | None = None,
    demos: Data | None = TrainSettings.demos,
    audit: str = TrainSettings.audit,
    iterations: int | None = TrainSettings.iterations,
    max_episodes: int | None = TrainSettings.max_episodes,
    restarts: float = TrainSettings.restarts,
    patience: int | None = TrainSettings.patience,
    validate_every: int = TrainSettings.validate_every,
    validation_episodes: int = TrainSettings.validation_episodes,
    episodes: int | None = TrainSettings.episodes,
    seed: int = TrainSettings.seed,
    shard: bool = TrainSettings.shard,
    resume: bool = TrainSettings.resume,
    trackers: Sequence[str] = TrainSettings.trackers,
) -> dict[str, Any]:
    """Improve `policy`, write the best to `out`/checkpoint and the last to `out`/latest, and return the result.

    `make_env` returns an `Env`, as for `evaluate`. With `resume`, the policy, the algorithm and the reward take their
    states from `out`/latest. `policy` ends with the best weights, unless the algorithm leaves it frozen.
    `vla-rl train --help` describes the other arguments.
    """
    out = Path(out)
    check_trackers(trackers)
    if iterations is None and max_episodes is None:
        raise UserError("With iterations=null, the run would never end. Give max_episodes as well.")
    learner = Learner(policy, algorithm, reward, out, seed=seed, resume=resume)
    if not learner.resumes:
        check_unused(out, CONFIG, *(_BEFORE_THE_FIRST_SAVE if resume else ()))
    journal = Journal(out, "train")
    with sigterm_as_ctrl_c(), plain_if_full(out), learner, closing(adapt_env(make_env())) as env:
        if ranks.leads():
            remove_scratch(out)
        collective.gather()  # no rank writes before that
        check_fit(env, policy)
        source = SimulatorSource(learner, env, curriculum, restarts, max_episodes)
        official = evaluation_specs(env, "official", episodes)
        reserved = evaluation_specs(env, "reserved", validation_episodes)

        framing = actor_traits(policy).framing
        copies = first_observation(env, official[0], framing)
        obs = copies(2)
        privileged_size = np.shape(obs.info["privileged"])[1]
        losses = learner.demonstrations(demos)
        scene = env.scene | {"tier": env.simulator.get("tier")}
        learner.set_up(obs, privileged_size=privileged_size, imitation_losses=losses, shard=shard, scene=scene)
        policy = learner.policy
        forecast(learner, env, copies(env.num_envs), source.keep_images, iterations, max_episodes)
        audit_reward(learner, audit, _audited_scene(make_env, env))
        policy.trained_on = env.scene  # type: ignore[attr-defined]

        if not learner.state.notes.get("before"):
            _score_before(learner, env, official, journal)
        validation = Validation(lambda: summarise(play(env, policy, reserved, "Validating")), validate_every)
        learn(learner, source, iterations=iterations, validation=validation, patience=patience, trackers=trackers)

        learner.load_checkpoint()
        finished = journal.result()  # any new iteration has removed it
        if finished:
            say(f"The run in {out} has finished already.")
            return finished
        assert learner.state.best
        saved = SavedEpisodes(journal, f"after{learner.state.best['iteration']}")
        with learner.resources.timing("scoring"):
            played = play(env, policy, official, "Scoring after RL", saved=saved)
        result = _result(learner, env, played)
        say("\n".join(f"{name}: {text}" for name, text in score_lines(result).items()))
        say(result["protocol"]["summary"])
        say(learner.resources.summary())
        learner.resources.write()
        return journal.finish(result, lambda: write_report(learner, env, result, played))


def _audited_scene(make_env: MakeEnv, env: EnvAdapter) -> MakeEnv | None:
    """Return a maker of the run's own scene at its image size, with time enough for the expert."""
    if not env.knows_truth:
        return None
    return lambda **settings: make_env(**settings | {"image_size": env.simulator["image_size"], "max_steps": None})


def _score_before(learner: Learner, env: EnvAdapter, official: list[EpisodeSpec], journal: Journal) -> None:
    learner.save_latest()  # so that a run stopped while it is scored can be resumed
    with learner.resources.timing("scoring"):
        played = play(env, learner.policy, official, "Scoring before RL", saved=SavedEpisodes(journal, "before"))
    learner.state.notes["before"] = summarise(played)
    keep_for_film(learner, played)
    learner.save_latest()
    say(f"Before RL: {describe(learner.state.notes['before'])}")


def _result(learner: Learner, env: EnvAdapter, played: list[Episode]) -> dict[str, Any]:
    state = learner.state
    assert state.best
    before = state.notes["before"]
    curve = [[row["episodes"], row["validation_success"]] for row in state.metrics if "validation_success" in row]
    return {
        "before": before,
        "after": summarise(played),
        "gain": paired([episode.success for episode in played], outcomes(before)),
        "best_iteration": state.best["iteration"],
        "training_episodes": state.episodes,
        "training_steps": state.metrics[-1].get("env_steps"),
        "curve": curve,
        "mean_success": float(np.mean([success for _, success in curve])),
        "warning": state.warning,
        "seed": learner.seed,
        "ranks": ranks.size(),
        "protocol": protocol_record(env, [episode.spec for episode in played], played, "official", greedy=True),
    }
