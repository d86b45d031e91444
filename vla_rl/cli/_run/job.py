"""One run of one command."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vla_rl._settings.fields import Settings
from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl.cli._classes import builder
from vla_rl.cli._folder import write_record
from vla_rl.cli._parts import TARGET, Config, values_for


@dataclass(frozen=True)
class Job:
    """A checked config, and what must be closed when the command ends."""

    config: Config
    resources: ExitStack

    @property
    def out(self) -> Path:
        """Return the output folder."""
        return Path(self.config["out"]).expanduser()

    @property
    def optional_out(self) -> Path | None:
        """Return the output folder of a command that needs none."""
        return self.out if self.config["out"] else None

    def arguments(self, settings: type[Settings]) -> Config:
        """Return the values of these settings, to pass by name."""
        return values_for(settings, self.config)

    def parts(self, *names: str) -> dict[str, Any]:
        """Build those of these sections that the config has."""
        parts = {name: builder(self.config[name], name)() for name in names if name in self.config}
        if "reward" in parts:
            say_model_device(self.config["reward"].get("model"))
        return parts

    def latest_policy(self) -> str | None:
        """Return the folder of the policy that this run saved last, if it has saved one."""
        latest = self.out / "latest"
        return str(latest) if (latest / "policy.safetensors").exists() else None

    def record(self) -> None:
        """Write the config as it now stands to the output folder."""
        if ranks.leads():
            write_record(self.out, self.config)


def say_device(what: str, name: str) -> None:
    """Print which device `name` stands for, since `auto` may have found no GPU."""
    from vla_rl._nn.devices import resolve_device

    say(f"Device of the {what}: {resolve_device(name)}")


def say_model_device(section: Any) -> None:
    """Print a built-in progress model's device, if it runs a network in this process."""
    if not isinstance(section, dict) or not str(section.get(TARGET)).startswith("vla_rl."):
        return
    if "device" in section and not section.get("endpoint"):
        say_device("progress model", section["device"])
