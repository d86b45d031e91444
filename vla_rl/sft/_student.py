"""The policy that is to be trained: made new, loaded, or given."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from vla_rl import checkpoint
from vla_rl._adapters.actor import actor_traits
from vla_rl._adapters.imitation import imitator
from vla_rl._distributed import collective
from vla_rl._nn.devices import resolve_device
from vla_rl._settings.fields import rules
from vla_rl._settings.policies import CLONE_DEVIATION, MiniSettings
from vla_rl._settings.sft import SftSettings
from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl._support.errors import Unusable, UserError, check_choice
from vla_rl._support.framing import overridden
from vla_rl.data import Layout, Recording, find_layout, read_instructions, read_steps
from vla_rl.policies import Embodiment, GaussianHead, Mini, Pretrained, Source, VlmPolicy, open_pretrained
from vla_rl.types import LIBERO_ACTIONS

_ANY_SIZE = 16  # of frames, where only the other facts are wanted


class Student(NamedTuple):
    """A policy to train, and how it will see the data."""

    policy: Any
    layout: Layout
    is_new: bool  # so its scaling of states and actions is still to be fitted


def make_student(episodes: Sequence[Recording], settings: SftSettings, policy_settings: dict[str, Any]) -> Student:
    """Return the policy that `settings.policy` names or is."""
    if not isinstance(settings.policy, str | os.PathLike):
        policy = _adopt(settings.policy, settings.device, policy_settings)
    elif str(settings.policy) == "mini":
        return _new_mini(episodes, settings, policy_settings)
    else:
        vlm = checkpoint.find_vlm(str(settings.policy))
        if vlm is not None:
            return _new_vlm_policy(vlm, episodes, settings, policy_settings)
        if checkpoint.fits_other_robots(str(settings.policy)):
            policy_settings = policy_settings | _other_robot(episodes, settings)
        policy = checkpoint.load_policy(settings.policy, settings.device, **policy_settings)
    return Student(policy, _layout_for(policy, episodes, settings), is_new=False)


def usual_learning_rate(policy: Any) -> float:
    """Return the default rate. Pretrained weights bear far smaller steps than new ones."""
    trains_only_a_new_head = isinstance(policy, VlmPolicy) and policy.encodes_once
    if not isinstance(policy, Pretrained) or trains_only_a_new_head:
        return 1e-3
    return 2e-4 if policy.config["settings"]["lora"] else 2e-5


def _adopt(policy: Any, device: str, policy_settings: dict[str, Any]) -> Any:
    """With `device=auto`, the caller's policy stays where it is: its own code may not follow it to another device."""
    imitator(policy)
    checkpoint.check_savable(policy)
    if policy_settings:
        raise UserError(f"A policy that is built already takes no policy_settings. Leave out {min(policy_settings)}.")
    if device != "auto":
        policy.to(resolve_device(device))
    if ranks.size() > 1:  # each rank has built its own, perhaps from another seed
        for tensor in policy.state_dict().values():
            collective.connect().broadcast(tensor, src=0)
    return policy


def _new_mini(episodes: Sequence[Recording], settings: SftSettings, policy_settings: dict[str, Any]) -> Student:
    layout = _layout_of_data(episodes, settings)
    if policy_settings.get("network") == "privileged":
        layout = replace(layout, cameras={})
    for key in policy_settings:
        check_choice("key", f"policy.{key}", [f"policy.{name}" for name in rules(MiniSettings)])
    with torch.random.fork_rng([]):
        torch.manual_seed(settings.seed)
        policy = Mini(
            _distinct_instructions(episodes),
            cameras=list(layout.cameras),
            image_size=layout.image_size,
            state_size=layout.state_size,
            action_spec=layout.action_spec,
            **policy_settings,
        )
    if isinstance(policy.head, GaussianHead) and policy_settings.get("deviation") is None:
        policy.head.set_deviation(CLONE_DEVIATION)
    return Student(policy.to(resolve_device(settings.device)), layout, is_new=True)


def _distinct_instructions(episodes: Sequence[Recording]) -> list[str]:
    instructions = []
    for episode in episodes:
        instructions.append(episode.instruction)
        with suppress(Unusable):  # it is listed when it is decoded
            instructions += dict.fromkeys(read_instructions(episode))
    return list(dict.fromkeys(instructions))


def _new_vlm_policy(
    vlm: Source, episodes: Sequence[Recording], settings: SftSettings, policy_settings: dict[str, Any]
) -> Student:
    layout = _layout_of_data(episodes, settings)
    stored_layout = {
        "cameras": list(layout.cameras),
        "image_size": layout.image_size,
        "state_size": layout.state_size,
        "action_spec": asdict(layout.action_spec),
    }
    own_settings = policy_settings | {"_layout": stored_layout}
    return Student(open_pretrained(VlmPolicy, vlm, settings.device, own_settings, settings.seed), layout, is_new=True)


def _other_robot(episodes: Sequence[Recording], settings: SftSettings) -> dict[str, Any]:
    """Return the setting that gives a published policy the data's robot, unless its actions are LIBERO's."""
    layout = find_layout(episodes, settings.cameras, _ANY_SIZE, settings.actions, settings.orientation)
    if layout.action_spec == LIBERO_ACTIONS:
        return {}
    parts = []
    for episode in episodes:
        with suppress(Unusable):  # it is listed when it is decoded
            steps = read_steps(episode)
            if (steps.state.shape[1], steps.actions.shape[1]) == (layout.state_size, layout.action_spec.size):
                parts.append(steps)
    states = np.concatenate([steps.state for steps in parts])
    actions = np.concatenate([steps.actions for steps in parts])
    say("The data's actions are not LIBERO's, so the policy takes their cameras, sizes and statistics.")
    return {"_robot": Embodiment.of_data(list(layout.cameras), layout.action_spec, states, actions).to_json()}


def _layout_of_data(episodes: Sequence[Recording], settings: SftSettings) -> Layout:
    layout = find_layout(
        episodes, settings.cameras, settings.image_size, settings.actions, settings.orientation, settings.framing
    )
    if not layout.cameras:
        raise UserError("cameras must name at least one, as in [image] or {agentview: image}.")
    return layout


def _layout_for(policy: Any, episodes: Sequence[Recording], settings: SftSettings) -> Layout:
    """Return how a policy that has its own cameras and actions will see the data, or refuse the pair."""
    traits = actor_traits(policy)
    image_size = traits.image_size
    framing = overridden(traits.framing.to_json() if traits.framing else {}, settings.framing or {})
    cameras = settings.cameras or policy.cameras
    layout = find_layout(
        episodes, cameras, settings.image_size or image_size, settings.actions, settings.orientation, framing
    )
    policy.action_spec.check(layout.action_spec, theirs="data's", remedy="Give data of the same robot.")
    has_other_size = bool(layout.cameras) and image_size not in (None, layout.image_size)
    if set(layout.cameras) != set(policy.cameras) or has_other_size:
        frames = f"{image_size} px frames" if image_size else "frames"
        raise UserError(
            f"The policy needs {frames} named {', '.join(policy.cameras) or 'nothing'}. Leave out image_size, and map "
            "the data's cameras to those names with cameras=."
        )
    return layout
