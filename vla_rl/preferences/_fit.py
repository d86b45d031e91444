"""`preferences fit`: learn a reward from a store's labels."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_rl._output.journal import long_run
from vla_rl._output.report import Report
from vla_rl._settings.fields import PathLike
from vla_rl._settings.preferences import PreferenceFitSettings
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.stats import describe, tally
from vla_rl.preferences._methods import Comparisons, train
from vla_rl.preferences._model import PreferenceModel
from vla_rl.preferences._store import Store
from vla_rl.preferences._transport import carried_labels, gromov_wasserstein
from vla_rl.types import Clip

_CARRIED_PAIRS = 100
_CARRIED_CONFIDENCE = 0.1  # they are guesses, and must not outvote the task's own labels
_FEW_LABELS = 5  # with more of those than this, the guesses count for less still
_SHOWN = 4


def fit(store: PathLike | None, out: PathLike, **keys: Any) -> dict[str, Any]:
    """Write a `PreferenceModel` to `out`/checkpoint, and return the result. `keys` are those of the command."""
    settings = PreferenceFitSettings(store=store, **keys)
    if not store:
        raise UserError("Give store=PATH, the folder that `vla-rl preferences label` wrote.")
    own = _open(store)
    test = _open(settings.test) if settings.test else None
    borrowed = _open(settings.borrow) if settings.borrow else None
    action_size = own.clips.actions.shape[-1]
    if test and (test.folder.resolve() == own.folder.resolve() or test.clips.actions.shape[-1] != action_size):
        raise UserError("test must be a store of other episodes, from the same robot. Label those, or leave it out.")

    with long_run(Path(out), "preferences fit", settings.resume) as journal, torch.random.fork_rng([]):
        finished = journal.result()
        if finished:
            return finished
        journal.begin()
        torch.manual_seed(settings.seed)
        model = PreferenceModel(settings.method, action_size)
        model.features.fit(np.concatenate(own.clips.frames))
        data = _comparisons(own, model, settings.labels)
        labels = len(data.pairs)
        if borrowed:
            data = _with_borrowed_labels(data, borrowed)
        loss = train(model.method, data, settings.steps)
        with torch.no_grad():
            low, high = model.method.values(data.features).mean(0).quantile(torch.tensor([0.02, 0.98])).tolist()
        model.span = max(high - low, 1e-6)
        model.save(journal.out / "checkpoint")

        score = _score(model, test) if test else None
        summary = f"Fitted {settings.method} on {labels} labels. "
        summary += f"Test pairs in the right order: {describe(score)}." if score else "Give test= to score it."
        say(summary)
        result = {"method": settings.method, "labels": labels, "loss": loss, "test": score}
        return journal.finish(result, lambda: _report(model, test or own, summary).write(journal.out))


def _open(folder: PathLike) -> Store:
    store = Store(folder)
    if all(label.preference == 0.5 for label in store.answered):
        raise UserError(f"No label in {folder} prefers one clip. Label more pairs, of episodes that differ.")
    return store


def _comparisons(store: Store, model: PreferenceModel, count: int | None = None) -> Comparisons:
    labels = store.answered[:count]
    return Comparisons(
        features=model.clip_features(store.clips.frames),
        actions=torch.tensor(store.clips.actions).float(),
        pairs=torch.tensor([[label.first, label.second] for label in labels]),
        preferences=torch.tensor([label.preference for label in labels]).float(),
        confidences=torch.tensor([label.confidence for label in labels]).float(),
        comments=[label.comment for label in labels],
        is_goal=torch.tensor(store.clips.is_goal),
    )


def _with_borrowed_labels(data: Comparisons, store: Store) -> Comparisons:
    """A mirrored match fits as well and turns every label round, so the task's own labels decide which it is."""
    reader = PreferenceModel("pearl", 0)
    reader.features.fit(np.concatenate(store.clips.frames))
    source = _comparisons(store, reader)
    plan = gromov_wasserstein(source.features.mean(1).double(), data.features.mean(1).double())
    chances = carried_labels(plan, source.pairs, source.preferences.double()).float()
    if ((chances[data.pairs[:, 0], data.pairs[:, 1]] - 0.5) * (data.preferences - 0.5)).sum() < 0:
        chances = chances.T
    pairs = torch.randint(len(chances), (_CARRIED_PAIRS, 2))
    preferences = torch.cat([data.preferences, chances[pairs[:, 0], pairs[:, 1]]])
    confidence = _CARRIED_CONFIDENCE * min(_FEW_LABELS / len(data.pairs), 1)
    confidences = torch.cat([data.confidences, torch.full([_CARRIED_PAIRS], confidence)])
    return replace(data, pairs=torch.cat([data.pairs, pairs]), preferences=preferences, confidences=confidences)


@torch.no_grad()
def _score(model: PreferenceModel, store: Store) -> dict[str, Any]:
    """Ties are left out."""
    data = _comparisons(store, model)
    first, second = model.method.returns(data.features, data.actions).mean(0)[data.pairs].unbind(1)
    agrees = (first - second) * (data.preferences - 0.5) > 0
    return tally(agrees[data.preferences != 0.5].numpy())


def _report(model: PreferenceModel, store: Store, summary: str) -> Report:
    report = Report("A reward from preferences")
    report.paragraph(summary)
    for frames, instruction in zip(store.clips.frames[:_SHOWN], store.clips.instructions, strict=False):
        report.clip(frames, {"progress": model.progress(Clip({"main": frames}), "")}, str(instruction))
    return report
