"""Try the policy on what an arm sees, without moving it, and report what would happen."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._adapters.actor import check_sample
from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl.protocols import Actor
from vla_rl.real import ArmEnv, Profile
from vla_rl.types import Observation


def first_observation(env: ArmEnv) -> Observation:
    """Return what a policy would see of an arm that has been checked."""
    seen = env.observe()
    images = {camera: frame[None].copy() for camera, frame in seen.frames.items()}
    return Observation(images, seen.state[None], [env.tasks[0].instruction], np.zeros((1, 2), np.int64))


def try_policy(env: ArmEnv, actor: Actor, greedy: bool) -> dict[str, Any]:
    """Refuse an actor that is too slow or gives bad actions, and return what it would do first."""
    obs = first_observation(env)
    check_sample(actor, actor.sample(obs, greedy), rows=1)  # which also warms it up
    started = time.monotonic()
    sample = actor.sample(obs, greedy)
    seconds = time.monotonic() - started
    timeout = env.profile.timeouts.policy
    if seconds > timeout:
        raise UserError(f"The policy takes {seconds:.1f} s, over timeouts.policy={timeout:g}. Serve it from a GPU.")
    check_sample(actor, sample, rows=1)
    chunk = sample.actions.astype(np.float64).reshape(-1, env.action_spec.size)
    return {
        "state": obs.state[0].tolist(),
        "first_action": chunk[0].tolist(),
        "first_action_limited": env.limited(chunk[0]).tolist(),
        "policy_seconds": seconds,
        "horizon": len(chunk),
    }


def report_dry_run(out: Path, envs: list[ArmEnv], checks: list[dict[str, Any]]) -> dict[str, Any]:
    """Say and write what the checks found on each arm, and return the result."""
    report = Report("Dry run")
    for env, found in zip(envs, checks, strict=True):
        lines = _findings(env, found)
        say("\n".join(f"{name}: {text}" for name, text in lines.items()))
        report.heading(f"{env.profile.namespace}, domain {env.profile.domain}")
        report.table(["", ""], list(lines.items()))
        for camera, frame in env.observe().frames.items():
            report.still(frame, f"{camera}, as the policy sees it")
    say("Every check passed, and nothing was moved.")
    report.write(out)
    return write_result(out, "deploy", {"dry_run": True, "checks": checks})


def _findings(env: ArmEnv, found: dict[str, Any]) -> dict[str, str]:
    profile = env.profile
    topics = {
        topic: "{rate_hz:.0f} Hz, {delay:.3f} s old".format(**timing) for topic, timing in found["topics"].items()
    }
    if profile.home is None:
        homing = "no motion, as the profile has no home"
    else:
        homing = f"home: from here, by {_numbers(profile.limits.offset(env.position, profile.home))}"
    return {
        **topics,
        "guard": f"stopped: {env.stop_reason}" if env.stop_reason else "armed",
        "position": _numbers(env.position),
        "state": _numbers(found["state"]),
        "policy": f"{found['horizon']} actions in {found['policy_seconds']:.3f} s",
        "its first action": _numbers(found["first_action"]),
        "within the limits": _numbers(found["first_action_limited"]),
        "before each episode": homing,
        "not checked": "; ".join(_unchecked(profile)),
    }


def _unchecked(profile: Profile) -> list[str]:
    """What only motion can show, or what the profile gives no means to check."""
    later = "a first motion will, once it is armed" if profile.first_motion else "first_motion is off"
    unchecked = [f"that the arm follows ({later})"]
    if not profile.interlocks and profile.transport != "own":
        unchecked.append("that its controller is active and its hardware runs (the profile has no interlocks)")
    if profile.command.type == "pose" and not profile.command.feedback:
        unchecked.append("that the controller moves the tool that is measured (the profile has no command.feedback)")
    return unchecked


def _numbers(values: Any) -> str:
    return "[" + ", ".join(f"{value:.3f}" for value in values) + "]"
