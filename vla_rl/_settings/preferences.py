"""Settings of the two `preferences` commands."""

from dataclasses import dataclass

from vla_rl._settings.data import Data, check_data
from vla_rl._settings.fields import MAX_SEED, PathLike, setting
from vla_rl._settings.models import HelperSettings
from vla_rl._settings.runs import ResumeSettings
from vla_rl._support.errors import UserError

METHODS = ("pebble", "ipl", "reed", "prior", "rapl", "primt", "pearl", "language")


@dataclass(kw_only=True)
class LabellerSettings(HelperSettings):
    """Who compares two clips."""

    labeller: str = setting(
        "person", "person, on a local page; vlm; or truth, the simulator's progress", choices=("person", "vlm", "truth")
    )
    wrong: float = setting(0.0, "truth: the share of its answers that it turns round", high=1)
    votes: int = setting(1, "times that a pair is asked about; without a majority it gets no label", low=1, high=25)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.wrong and self.labeller != "truth":
            raise UserError(f"{self.section}wrong applies to labeller=truth. Leave it out.")
        if self.votes > 1 and self.labeller == "person":
            raise UserError("A person is asked once. Leave out votes.")
        if self.labeller != "vlm" and (self.endpoint or self.vlm != HelperSettings.vlm):
            raise UserError(f"vlm and endpoint apply to {self.section}labeller=vlm. Add that.")


@dataclass(kw_only=True)
class LabelSettings(LabellerSettings, ResumeSettings):
    """Cut episodes into clips, and compare pairs of them."""

    data: Data | None = setting(None, "episodes: videos, or any data set", check=check_data)
    instruction: str | None = setting(None, "the task, for episodes that have none")
    labels: int = setting(100, "pairs to ask about", low=1, high=100_000)
    stride: int = setting(4, "steps between the eight frames of a clip", low=1, high=1000)
    same_time: float = setting(0.5, "the share of pairs whose clips begin at the same step", high=1)
    port: int = setting(0, "person: of the page, on 127.0.0.1; 0 takes a free one", high=65535)
    seed: int = setting(0, "of the clips and pairs", high=MAX_SEED)


@dataclass(kw_only=True)
class PreferenceFitSettings(ResumeSettings):
    """Learn a reward from compared clips."""

    store: PathLike | None = setting(None, "the folder that `vla-rl preferences label` wrote")
    method: str = setting("pebble", ", ".join(METHODS), choices=METHODS)
    test: PathLike | None = setting(None, "a store of other episodes, to score the model on")
    borrow: PathLike | None = setting(None, "pearl: the store of another task, whose labels are carried over")
    labels: int | None = setting(None, "use only the first so many; null: all", low=1)
    steps: int = setting(200, "optimiser steps", low=1, high=100_000)
    seed: int = setting(0, "of the weights and batches", high=MAX_SEED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.borrow) != (self.method == "pearl"):
            raise UserError("method=pearl and borrow=STORE go together. Give both, or neither.")
