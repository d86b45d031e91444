"""Run one command whose config is ready."""

import shlex
from contextlib import ExitStack
from pathlib import Path

from vla_rl._distributed import collective
from vla_rl._output.runs import finished_result, has_saved_work
from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl.cli._commands import Command
from vla_rl.cli._folder import claimed, new_folder_name
from vla_rl.cli._parts import Config
from vla_rl.cli._run import Job
from vla_rl.cli._trust import words_to_resume

_EXTENDABLE = ("train", "deploy")  # a finished run of these may be given more to do


def launch(command: Command, config: Config) -> int:
    """Claim the output folder, run the command, and return its exit status."""
    if _has_finished(command, config):
        say(f"The run in {config['out']} has finished already.")
        return 0
    with ExitStack() as resources:
        job = Job(config, resources)
        if (command.always_writes or config.get("data")) and not config["out"]:
            config["out"] = collective.gather(new_folder_name(command.name))[0]
        if config.get("out"):
            _claim(job)
        try:
            return command.run(job) or 0
        except KeyboardInterrupt as stop:
            if "resume" in config and _has_progress(job):
                words = ["resume=true", shlex.quote(f"out={job.out}"), *words_to_resume(command, config)]
                stop.add_note(f"To go on: vla-rl {command.name} {' '.join(words)}")
            raise


def _has_finished(command: Command, config: Config) -> bool:
    if not config.get("resume") or command.name in _EXTENDABLE:
        return False
    return finished_result(Path(config["out"]).expanduser(), command.name) is not None


def _claim(job: Job) -> None:
    resume = job.config.get("resume", False)
    if ranks.leads():
        job.resources.enter_context(claimed(job.out, resume))
        job.resources.callback(_announce_report, job.out / "report.html", _changed_at(job.out / "report.html"))
    collective.gather()  # every rank has now read the record, and the folder exists
    if not resume:
        job.record()


def _has_progress(job: Job) -> bool:
    if "robot" not in job.config:
        return has_saved_work(job.out)
    from vla_rl.deploy import resumable

    return resumable(job.out)


def _changed_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _announce_report(report: Path, before: int | None) -> None:
    if _changed_at(report) != before:
        say(f"Report: {report}")
