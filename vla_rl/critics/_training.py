"""Read the data, and fit a critic to it. Both are saved as they go."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from vla_rl._adapters.actor import actor_traits
from vla_rl._edit_space import EditSpace
from vla_rl._edits import Proposal, propose_along
from vla_rl._nn.resources import Resources
from vla_rl._nn.snapshots import Snapshots
from vla_rl._output.journal import Journal
from vla_rl._output.tracking import Tracker
from vla_rl._settings.critic import CriticSettings
from vla_rl._support.console import progress, say
from vla_rl._support.draws import Draws
from vla_rl._support.errors import Unusable, UserError
from vla_rl.critics._edit_critic import MEMBERS, EditCritic, Networks
from vla_rl.critics._familiarity import Familiarity
from vla_rl.critics._offline import BATCH_SIZE, LEARNERS, Learner
from vla_rl.critics._transitions import Decisions, Transitions, read_decisions, transitions_of
from vla_rl.data import Layout, Recording, by_data_set, find_layout, read_steps
from vla_rl.progress import auroc
from vla_rl.protocols import Actor

_LOG_EVERY = 100
_SUCCESS_SHARE = 0.25  # of a batch is set aside for successes, which may be rare and are all that shows the way
_HELD_OUT = 10  # one episode in so many
_MAX_STEPS_OF_DATA = 2_000_000  # about 3 GB for a mini with two cameras


class Fitted(NamedTuple):
    """A critic, and how its training went."""

    critic: EditCritic
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    problems: list[dict[str, str]]  # the name and problem of each unusable episode


class _Episode(NamedTuple):
    recording: Recording
    decisions: Decisions


def fit_critic(
    policy: Actor, recordings: Sequence[Recording], settings: CriticSettings, journal: Journal, resources: Resources
) -> Fitted:
    """Fit a critic of edits of `policy`. It draws on torch's generator, which the caller seeds."""
    if sum(map(_length, recordings)) > _MAX_STEPS_OF_DATA:
        raise UserError(f"A critic takes up to {_MAX_STEPS_OF_DATA:,} steps of data. Give less.")
    if not any(recording.success for recording in recordings):
        raise UserError(
            "No episode is known to succeed, so there is nothing to steer towards. Add demonstrations to data=."
        )
    layouts = _layouts(recordings, policy)
    journal.check_same(data=_describe(recordings))
    trial = _try_policy(policy, recordings, layouts)
    horizon = trial.chunks.shape[1]
    with resources.timing("reading"):
        episodes, problems = _read(recordings, policy, layouts, horizon, journal)

    rng = np.random.default_rng(settings.seed)
    shuffled = [episodes[index] for index in rng.permutation(len(episodes))]
    held_out = shuffled[: len(episodes) // _HELD_OUT]
    fitted = shuffled[len(held_out) :]
    familiarity = Familiarity.fit(_thumbnails(fitted), _thumbnails(held_out), rng)
    starts = Familiarity.of_starts(_thumbnails(episodes, 1), rng)

    def transitions(chosen: list[_Episode]) -> Transitions:
        parts = [
            transitions_of(
                decisions,
                bool(recording.success),
                horizon,
                settings.discount,
                settings.inner_discount,
                shares=rng.exponential(size=MEMBERS),  # the Bayesian bootstrap
            )
            for recording, decisions in chosen
        ]
        return Transitions.join(parts)

    data = transitions(fitted)
    space = EditSpace(policy.action_spec)
    networks = Networks(trial.sizes, space.size, LEARNERS[settings.method].bins)
    networks.scaler.fit(data.situations)
    learner = LEARNERS[settings.method](networks, space, settings, rng, actor_traits(policy).temperature)
    draws = Draws(_weights(fitted))
    resources.begin(networks, lambda: None)
    with resources.timing("updating"):
        metrics = _train(learner, data, draws, transitions(held_out) if held_out else None, journal)

    summary = {
        "method": settings.method,
        "episodes": len(episodes),
        "successes": sum(bool(recording.success) for recording, _ in episodes),
        "held_out_episodes": len(held_out),
        "held_out_auroc": metrics[-1].get("held_out_auroc"),
    }
    return Fitted(EditCritic(policy, horizon, networks, familiarity, starts), summary, metrics, problems)


def _layouts(recordings: Sequence[Recording], policy: Actor) -> dict[int, Layout]:
    """Return how each recording's frames are read, by its `id`. Data sets may name and turn their cameras apart."""
    traits = actor_traits(policy)
    framing = traits.framing.to_json() if traits.framing else None
    layouts: dict[int, Layout] = {}
    for data_set in by_data_set(recordings):
        layout = find_layout(data_set, policy.cameras, traits.image_size, framing=framing)
        policy.action_spec.check(layout.action_spec, theirs="data's", remedy="Give data of the same robot.")
        layouts |= dict.fromkeys(map(id, data_set), layout)
    return layouts


def _length(recording: Recording) -> int:
    """A damaged episode counts for nothing here, and is named when it is read."""
    try:
        return recording.length
    except Unusable:
        return 0


def _describe(recordings: Sequence[Recording]) -> str:
    listed = [(_length(recording), recording.success, recording.weight) for recording in recordings]
    return f"{len(recordings)} episodes (checksum {zlib.crc32(repr(listed).encode()):08x})"


def _try_policy(policy: Actor, recordings: Sequence[Recording], layouts: dict[int, Layout]) -> Proposal:
    """Return its proposal for black frames, which shows the length of its chunks and the size of its features."""
    problem = None
    for recording in recordings:
        try:
            state = read_steps(recording).state[:1]
        except Unusable as error:
            problem = error
            continue
        side = layouts[id(recording)].framing.size
        images = dict.fromkeys(policy.cameras, np.zeros((1, side, side, 3), np.uint8))
        return propose_along(policy, images, state, [recording.instruction])
    raise UserError(f"No episode can be used. {problem}")


def _read(
    recordings: Sequence[Recording], policy: Actor, layouts: dict[int, Layout], horizon: int, journal: Journal
) -> tuple[list[_Episode], list[dict[str, str]]]:
    episodes = []
    problems = []
    with progress("Reading", len(recordings)) as advance:
        for index, recording in enumerate(recordings):
            read = partial(read_decisions, recording, policy, layouts[id(recording)], horizon)
            try:
                episodes.append(_Episode(recording, journal.remember(f"episode{index}", read)))
            except Unusable as error:
                problems.append({"name": recording.name, "problem": str(error)})
            advance()
    if not any(recording.success for recording, _ in episodes):
        journal.abandon()
        raise UserError(f"No usable episode succeeds, so there is nothing to steer towards. {problems[0]['problem']}")
    if problems:
        say(f"Warning: {len(problems)} episodes were unusable. result.json lists them.")
    return episodes, problems


def _weights(episodes: Sequence[_Episode]) -> np.ndarray:
    """Return how often each decision is drawn."""
    lengths = [len(decisions["steps"]) for _, decisions in episodes]
    weights = np.repeat([float(recording.weight) for recording, _ in episodes], lengths)
    of_successes = weights * np.repeat([bool(recording.success) for recording, _ in episodes], lengths)
    if not of_successes.any():
        return weights
    return (1 - _SUCCESS_SHARE) * weights / weights.sum() + _SUCCESS_SHARE * of_successes / of_successes.sum()


def _thumbnails(episodes: Sequence[_Episode], most: int | None = None) -> torch.Tensor:
    """Of each episode's decisions, or of only its first few."""
    return torch.cat([torch.tensor(decisions["thumbnails"][:most]) for _, decisions in episodes] or [torch.empty(0)])


def _train(
    learner: Learner, data: Transitions, draws: Draws, held_out: Transitions | None, journal: Journal
) -> list[dict[str, Any]]:
    """Take the steps that are left, and return the metrics."""
    steps = learner.settings.steps
    snapshots = Snapshots(journal, learner.state)
    earlier = snapshots.restore()
    step = earlier.get("step", 0)
    with (
        closing(Tracker(journal.out, (), earlier.get("rows", ()))) as tracker,
        progress("Fitting", steps, step) as advance,
        snapshots.saving(lambda: {"step": step, "rows": tracker.rows}) as after_step,
    ):
        while step < steps:
            metrics = learner.step(data[draws.rows(learner.rng, BATCH_SIZE)])
            step += 1
            advance(f"Q {metrics['q']:.2f}")
            if step % _LOG_EVERY == 0 or step == steps:
                tracker.log(metrics | _held_out_metrics(learner.networks, held_out), step)
            after_step()
    return tracker.rows


@torch.no_grad()
def _held_out_metrics(networks: Networks, data: Transitions | None) -> dict[str, float]:
    """Return how well Q tells the chunks of successes from those of failures, if there are both."""
    if data is None:
        return {}
    values = networks(data.situations, data.edits[:, None]).mean(0)[:, 0]
    score = auroc(values.numpy(), (data.returns > 0).numpy())
    return {} if score is None else {"held_out_auroc": score}
