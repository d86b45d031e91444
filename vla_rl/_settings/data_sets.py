"""Settings of `vla-rl inspect data=` and `vla-rl export data=`."""

from collections.abc import Sequence
from dataclasses import dataclass

from vla_rl._settings.data import Data, check_data, data_sources
from vla_rl._settings.envs import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE
from vla_rl._settings.fields import setting
from vla_rl._settings.runs import ResumeSettings
from vla_rl._support.errors import UserError


@dataclass(kw_only=True)
class WholeDataSettings(ResumeSettings):
    """The episodes that are gone through, each once."""

    data: Data | None = setting(None, "in place of a policy: any data set or videos that can be read", check=check_data)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and any(source.weight != 1 for source in data_sources(self.data)):
            raise UserError("data.weight applies to commands that train. Leave it out.")


@dataclass(kw_only=True)
class InspectDataSettings(WholeDataSettings):
    """Of `vla-rl inspect data=`."""

    episodes: int | None = setting(None, "of the data, read only so many, evenly spaced", low=1, high=100_000_000)


@dataclass(kw_only=True)
class ExportDataSettings(WholeDataSettings):
    """Of `vla-rl export data=`."""

    fps: int | None = setting(
        None, "the rate to state; null: that of the actions, or else the data's", low=1, high=1000
    )
    redraw: Sequence[str] | None = setting(None, "cameras of LIBERO's scene to draw afresh, from the recorded states")
    redraw_size: int = setting(256, "of their frames, in pixels", low=MIN_IMAGE_SIZE, high=MAX_IMAGE_SIZE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.redraw and self.redraw_size != ExportDataSettings.redraw_size:
            raise UserError("redraw_size applies to frames that are drawn afresh. Add redraw=[agentview,wrist].")
