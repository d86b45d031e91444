"""The `progress` and `preferences` commands."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vla_rl._settings.assess import AuditSettings, CurateSettings, FitSettings, ProgressBenchSettings, ScoreSettings
from vla_rl._settings.preferences import LabelSettings, PreferenceFitSettings
from vla_rl.cli._classes import builder
from vla_rl.cli._parts import Config
from vla_rl.cli._run.job import Job, say_device, say_model_device

_AUDIT_TASK = "libero_object/0"


def score(job: Job) -> None:
    """Draw a progress curve for each episode."""
    _find_data(job)
    from vla_rl.assess import score

    score(model=_build(job.config["model"]), out=job.out, **job.arguments(ScoreSettings))


def fit(job: Job) -> None:
    """Train a pairwise progress model."""
    _find_data(job)
    from vla_rl.assess import fit

    say_device("progress model", job.config["device"])
    fit(out=job.out, **job.arguments(FitSettings))


def bench(job: Job) -> None:
    """Compare progress models."""
    _find_data(job)
    from vla_rl.assess import bench

    bench(models=_Models(job.config["model"]), out=job.out, **job.arguments(ProgressBenchSettings))


def audit(job: Job) -> None:
    """Say whether a progress model is fit to train on."""
    config = job.config
    if config["data"]:
        _find_data(job)
    from vla_rl.assess import audit

    model = _build(config["model"])
    arguments = job.arguments(AuditSettings)
    if config["env"]["tasks"] or not config["data"]:
        arguments["make_env"] = _scene_maker(config["env"], model)
    audit(model=model, out=job.out, **arguments)


def curate(job: Job) -> None:
    """Rank a data set's episodes."""
    _find_data(job)
    from vla_rl.assess import curate

    curate(model=_build(job.config["model"]), out=job.out, **job.arguments(CurateSettings))


def label_preferences(job: Job) -> None:
    """Compare clips."""
    _find_data(job)
    from vla_rl.preferences import label

    label(out=job.out, **job.arguments(LabelSettings))


def fit_preferences(job: Job) -> None:
    """Learn a reward from compared clips."""
    from vla_rl.preferences import fit

    fit(out=job.out, **job.arguments(PreferenceFitSettings))


class _Models(Mapping[str, Any]):
    """Each is built when it is asked for, so that several VLMs need not fit in memory together."""

    def __init__(self, sections: dict[str, Config]) -> None:
        self._sections = sections

    def __getitem__(self, name: str) -> Any:
        return _build(self._sections[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._sections)

    def __len__(self) -> int:
        return len(self._sections)


def _build(section: Config) -> Any:
    say_model_device(section)
    return builder(section, "model")()


def _find_data(job: Job) -> None:
    """A wrong path is found before a model's gigabytes are loaded."""
    from vla_rl.data import read_episodes

    read_episodes(job.config["data"])


def _scene_maker(env: Config, model: Any) -> Callable[..., Any]:
    from vla_rl.progress import Judge
    from vla_rl.sim.env import LiberoEnv

    scene: Config = {"tasks": [_AUDIT_TASK]}
    if not env["tasks"]:
        trained_on = Judge(model).trained_on
        scene.update({key: trained_on[key] for key in env if key in trained_on})
    scene.update({key: value for key, value in env.items() if value is not None})
    return functools.partial(LiberoEnv, **scene)
