"""Play episodes: observe, decide and step, until every one has ended."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.env import EnvAdapter, adapt_env
from vla_rl._support.errors import UserError
from vla_rl.protocols import Actor, Env
from vla_rl.rollout._rows import Rows
from vla_rl.types import Episode, EpisodeSpec, Sample


class _Request(NamedTuple):
    rows: list[int]
    result: Callable[[], Sample]  # waits for the actor's decision, or makes it


def collect(
    env: Env | EnvAdapter,
    actor: Actor,
    specs: Sequence[EpisodeSpec],
    *,
    greedy: bool = False,
    keep_images: bool = False,
    keep_snapshots: bool = False,
    on_episode: Callable[[Episode], None] | None = None,
    played: Mapping[EpisodeSpec, Episode] | None = None,
) -> list[Episode]:
    """Run one episode for each spec, and return them in that order. A row that finishes takes the next spec.

    If the environment has `overlap`, its rows form two lanes, and the actor decides for one while the other moves.
    `on_episode` is called with each episode as it ends. Those in `played`, from a call that was stopped, are not
    played again, and the others come out as they would have in that call.
    """
    adapted = adapt_env(env)
    check_fit(adapted, actor)
    played = played or {}
    if all(spec in played for spec in specs):
        return [played[spec] for spec in specs]
    rows = Rows(adapted, actor, specs, keep_images, keep_snapshots, on_episode, played)
    lane_count = 2 if adapted.overlap else 1
    lanes = deque(lane.tolist() for lane in np.array_split(np.arange(adapted.num_envs), lane_count))
    requests: deque[_Request] = deque()
    with ThreadPoolExecutor(1, initializer=_same_gpu_as_caller()) as inference:
        while not rows.all_finished:
            while len(requests) < lane_count:
                lanes.rotate(-1)
                active = rows.fill(lanes[-1])
                decide: Callable[[], Sample] = functools.partial(actor.sample, rows.observe(active), greedy)
                if active and adapted.overlap:
                    decide = inference.submit(decide).result
                requests.append(_Request(active, decide))
            request = requests.popleft()
            if request.rows:
                rows.step(request.rows, request.result())
    return [rows.finished[index] for index in range(len(specs))]


def check_fit(env: Env | EnvAdapter, actor: Actor) -> None:
    """Compare the actor's conventions with the environment's, before anything moves."""
    adapted = adapt_env(env)
    traits = actor_traits(actor)
    traits.check_tasks(adapted.task_names)
    actor.action_spec.check(adapted.action_spec)
    for camera in actor.cameras:
        if camera not in adapted.cameras:
            raise UserError(f"The policy needs the camera {camera}. Add it to env.cameras.")
        if traits.framing and not adapted.has_image_size:  # a camera's frames may have any size and shape
            continue
        wanted = traits.image_size
        offered = adapted.frame_size(camera)
        if wanted and offered and offered != wanted:
            raise UserError(f"The policy needs {wanted} px frames, not {offered}. Set env.image_size={wanted}.")


def _same_gpu_as_caller() -> Callable[[], None] | None:
    """Return a thread's initialiser. A new thread starts on GPU 0, whichever GPU is this rank's."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return functools.partial(torch.cuda.set_device, torch.cuda.current_device())
