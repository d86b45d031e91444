"""Recorded demonstrations as episodes, for an algorithm that learns from a replay."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.policy import greedy_with_features
from vla_rl._settings.data import Data, data_in_words
from vla_rl._support.console import progress, say
from vla_rl._support.errors import Unusable, UserError
from vla_rl.data import Layout, Recording, find_layout, read_episodes, read_framed, read_steps
from vla_rl.protocols import Actor
from vla_rl.rollout import guided_episode
from vla_rl.types import Episode, Observation


def demonstrated_episodes(source: Data, policy: Actor, obs: Observation, scene: Mapping[str, Any]) -> Iterator[Episode]:
    """Yield the episodes of `source`, cut into the policy's chunks. One with no stated outcome counts as a success."""
    recordings = read_episodes(source)
    traits = actor_traits(policy)
    asked = traits.framing.to_json() if traits.framing else None
    layout = find_layout(recordings, policy.cameras, traits.image_size, framing=asked)
    policy.action_spec.check(layout.action_spec, theirs="data's", remedy="Give data of the same robot.")
    horizon = traits.horizon or greedy_with_features(policy, obs)[0].shape[1]
    problems = []
    with progress("Reading demonstrations", len(recordings)) as advance:
        for recording in recordings:
            _check_scene(recording, scene)
            try:
                yield _episode(recording, layout, horizon)
            except Unusable as error:
                problems.append(str(error))
            advance()
    if len(problems) == len(recordings):
        raise UserError(f"No episode of {data_in_words(source)} can be used. {problems[0]}")
    if problems:
        say(f"Warning: {len(problems)} demonstrations were left out. The first: {problems[0]}")


def _check_scene(recording: Recording, scene: Mapping[str, Any]) -> None:
    """A critic would learn from these that moves succeed which now fail."""
    recorded = recording.conventions.scene if recording.conventions else {}
    if "shift" in recorded and "shift" in scene and (recorded["shift"] or {}) != (scene["shift"] or {}):
        raise UserError(
            f"{recording.name} was recorded with shift={recorded['shift']}, and this run has {scene['shift']}. Record "
            "demonstrations in this scene, or leave out demos=."
        )


def _episode(recording: Recording, layout: Layout, horizon: int) -> Episode:
    steps = read_steps(recording)
    executed = recording.column("executed_action")
    actions = steps.actions if executed is None else executed.astype(np.float32)
    pushed = recording.column("disturbed")
    true_progress = recording.column("progress")

    def read_frames(moments: np.ndarray) -> dict[str, np.ndarray]:
        return {
            camera: read_framed(recording, source, moments, layout.framing, camera, layout.flips)
            for camera, source in layout.cameras.items()
        }

    return guided_episode(
        actions,
        steps.state,
        read_frames,
        chosen=np.ones(len(actions), bool) if pushed is None else ~pushed.astype(bool).ravel(),
        horizon=horizon,
        instruction=recording.instruction,
        success=recording.success is not False,
        progress=None if true_progress is None else true_progress.ravel(),
    )
