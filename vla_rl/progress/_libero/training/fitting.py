"""The two rounds of fitting. Each goes on from what its folder holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vla_rl.progress._libero.networks import FILE, Networks
from vla_rl.progress._libero.training.detecting import train_detector
from vla_rl.progress._libero.training.plays import record_plays
from vla_rl.progress._libero.training.reading import film_plays, train_reader
from vla_rl.sim.play import Play
from vla_rl.sim.tasks import resolve_tasks

_DETECTOR_STEPS = (7500, 1300)  # in each round
_READER_STEPS = (9000, 3000)
_SECOND_RATE = 0.25  # of the first round's learning rates
_REVIEW_EVERY = 3  # the second round keeps one in so many of the first's plays


def fit(first: Path, second: Path, episodes: Mapping[str, int], left_out: Mapping[str, int], seed: int) -> None:
    """Fit a model without the tasks `left_out` in `first`, and then teach it those too in `second`."""
    plays = record_plays(first / "plays", episodes, left_out, seed)
    if not (first / FILE).exists():
        _round(first, plays, seed, None)
    if not (second / FILE).exists():
        new_plays = record_plays(second / "plays", left_out, (), seed)
        _round(second, new_plays + plays[::_REVIEW_EVERY], seed, Networks.load(first))


def _round(out: Path, plays: Sequence[Play], seed: int, earlier: Networks | None) -> None:
    number = int(earlier is not None)
    rate = _SECOND_RATE if earlier else 1.0
    networks = earlier or Networks.new(seed)
    train_detector(networks.detector, out / "detector.pt", plays, _DETECTOR_STEPS[number], rate, seed + number)
    films = film_plays(out / "films", plays, networks.detector, seed)
    train_reader(networks.reader, films, _READER_STEPS[number], rate, seed)
    tasks = resolve_tasks(sorted({play.task for play in plays}))
    instructions = {*networks.instructions, *(task.instruction for task in tasks)}
    networks._replace(instructions=tuple(sorted(instructions))).save(out)
