"""What a deployment leaves behind: its episodes as a data set, its result, and its report."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._output.report import Report
from vla_rl._output.runs import write_result
from vla_rl._support.console import say
from vla_rl._support.stats import describe, tally
from vla_rl.data import LeRobotWriter
from vla_rl.real._env import ArmEnv
from vla_rl.real._pilot import Take
from vla_rl.types import ActionSpec

_WINDOW = 20  # episodes in the report's moving mean
_PANELS = {"Return": ("return",), "Size of the update": ("kl", "clipped"), "Critic": ("explained_variance",)}


class ArmLog:
    """Each episode is on disk, in a data set that opens, before the next begins."""

    def __init__(self, out: Path, action_spec: ActionSpec, instruction: str, planned: int) -> None:
        self._out, self._instruction, self._planned, self._rate = out, instruction, planned, action_spec.rate_hz
        self._writer = LeRobotWriter(out / "dataset", action_spec, {}, episodes_a_file=1, robot=None)
        self._rows: list[dict[str, Any]] = []
        self._films: dict[bool, np.ndarray] = {}
        self._last: dict[int, Take] = {}
        self._lock = threading.Lock()

    def keep(self, arm: int, take: Take) -> None:
        with self._lock:
            if self._last.get(arm) is take or not (take.steps or take.helped):
                return
            self._last[arm], steps = take, take.steps
            human = np.array([step.human for step in steps], bool)
            row = {"arm": arm, "success": take.success, "stopped": take.stopped, "steps": len(steps)}
            row |= {"human_steps": int(human.sum()), "late_ticks": take.late, "recorded": bool(steps)}
            self._rows.append(row)
            verdict = f"stopped: {take.stopped}" if take.stopped else "success" if take.success else "failure"
            helped = f", {human.sum()} of them the operator's" * bool(human.any())
            say(f"{len(self._rows)}/{self._planned}: {verdict}, after {len(steps)} steps{helped}")
            if not steps:
                return
            last = np.arange(len(steps)) == len(steps) - 1
            images = {name: np.array([step.view.frames[name] for step in steps]) for name in steps[0].view.frames}
            columns = {
                "observation.state": np.array([step.view.state for step in steps]),
                "action": np.array([step.action for step in steps]),
                "human": human,
                "arm": np.full(len(steps), arm),
                "time": np.array([step.time for step in steps]),
                "next.done": last,
                "next.reward": (last & take.success).astype(np.float32),
            }
            self._writer.add(self._instruction, columns, images)
            self._writer.close()
            self._films[take.success] = np.concatenate(list(images.values()), axis=2)

    def finish(self, more: dict[str, Any], updates: Sequence[dict[str, float]]) -> dict[str, Any]:
        """An episode that was stopped counts as a failure. With no episode, nothing is written."""
        if not self._rows:
            return {}
        result = tally([row["success"] for row in self._rows])
        alone = [row["success"] for row in self._rows if not row["human_steps"]]
        result |= {"unaided": tally(alone) if alone else None, "instruction": self._instruction}
        result |= {
            "stopped": sum(bool(row["stopped"]) for row in self._rows),
            "finished": len(self._rows) >= self._planned,
        }
        summary = f"Success: {describe(result)}."
        summary += f" With no help: {describe(result['unaided'])}." if 0 < len(alone) < len(self._rows) else ""
        say(summary)
        report = Report(f"On the arm: {self._instruction}")
        report.paragraph(summary)
        for success, frames in self._films.items():
            report.video(frames, round(self._rate), f"The last {'success' if success else 'failure'}")
        means = [{"episodes": end, "success": np.mean(alone[:end][-_WINDOW:])} for end in range(1, len(alone) + 1)]
        report.curves(means, {f"Success with no help, over the last {_WINDOW}": ("success",)}, x="episodes")
        report.curves(updates, dict(_PANELS), x="episodes")
        report.table(["Episode", *self._rows[0]], [[index, *row.values()] for index, row in enumerate(self._rows, 1)])
        report.write(self._out)
        return write_result(self._out, "deploy", result | more | {"takes": self._rows})


def report_dry_run(out: Path, envs: Sequence[ArmEnv], checks: list[dict[str, Any]]) -> dict[str, Any]:
    report = Report("Dry run")
    for env, found in zip(envs, checks, strict=True):
        profile, here = env.link.profile, env.link.arm.position
        lines = {topic: "{rate_hz:.0f} Hz, {delay:.3f} s old".format(**own) for topic, own in found["topics"].items()}
        lines["guard"] = "armed" if env.link.status["armed_at"] else f"stopped: {env.link.status['reason']}"
        lines["position"], lines["state"] = _numbers(here), _numbers(found["state"])
        lines["policy"] = f"{found['horizon']} actions in {found['policy_seconds']:.3f} s"
        lines["its first action"] = _numbers(found["first_action"])
        lines["within the limits"] = _numbers(found["first_action_limited"])
        lines["before each episode"] = "no motion, as the profile has no home"
        if profile.home is not None:
            lines["before each episode"] = (
                f"straight home: from here, by {_numbers(profile.limits.offset(here, profile.home))}"
            )
        say("\n".join(f"{name}: {text}" for name, text in lines.items()))
        report.heading(f"{profile.namespace}, domain {profile.domain}")
        report.table(["", ""], list(lines.items()))
        for camera, frame in env.link.frames().items():
            report.video(frame[None].repeat(2, 0), 1, f"{camera}, as the policy sees it")
    say("Every check passed, and nothing was moved.")
    report.write(out)
    return write_result(out, "deploy", {"dry_run": True, "checks": checks})


def _numbers(values: Any) -> str:
    return "[" + ", ".join(f"{value:.3f}" for value in values) + "]"
