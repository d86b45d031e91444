"""The setting that every long command has."""

from dataclasses import dataclass

from vla_rl._settings.fields import Settings, setting


@dataclass(kw_only=True)
class ResumeSettings(Settings):
    """Whether a command may go on from what it saved."""

    resume: bool = setting(False, "go on with the run in out, or start it if there is none")
