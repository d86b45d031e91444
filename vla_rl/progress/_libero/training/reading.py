"""Training the reader, on what the trained detector makes of videos of the plays."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from torch.nn import functional as F

from vla_rl._output.video import VideoWriter
from vla_rl._support.console import progress
from vla_rl._support.files import atomic
from vla_rl.progress._libero.detector import Detector
from vla_rl.progress._libero.grounding import zone_at
from vla_rl.progress._libero.landmarks import CLASS_OF_KIND
from vla_rl.progress._libero.model import resized
from vla_rl.progress._libero.reader import ZONE, Evidence, Reader
from vla_rl.progress._libero.tracking import Track, find_tracks, stacked
from vla_rl.progress._libero.training.misperception import misperceived
from vla_rl.progress._libero.training.plays import chances
from vla_rl.progress._sampling import resampled_frames
from vla_rl.sim.play import Play
from vla_rl.sim.survey import Survey, survey_of

_FRAMES = 24
_FILMS_A_FILE = 120
_BATCH_SIZE = 64
_LEARNING_RATE = 3e-3
_ZONE_METRES = 0.02  # the spread of a zone's true place around where the words put it
_OWN_SHARE = 0.75  # of the examples are of the goal that was played


class Film(NamedTuple):
    """One play as the detector saw it, for N landmarks and G goals."""

    play: Play
    tracks: Track  # each part has a first axis N
    values: np.ndarray  # [T, G]: the truth


def film_plays(folder: Path, plays: Sequence[Play], detector: Detector, seed: int) -> list[Film]:
    """Film each play and track its landmarks, unless `folder` has that."""
    folder.mkdir(parents=True, exist_ok=True)
    firsts = range(0, len(plays), _FILMS_A_FILE)

    def films_from(first: int) -> list[Film]:
        file = folder / f"{first}.pt"
        part = plays[first : first + _FILMS_A_FILE]
        if not file.exists():
            rng = np.random.default_rng([seed, first])
            films = [_film(play, detector, rng) for play in part]
            with atomic(file) as scratch:
                torch.save([[torch.tensor(array) for array in (*film.tracks, film.values)] for film in films], scratch)
        saved = [[tensor.numpy() for tensor in film] for film in torch.load(file, weights_only=True)]
        return [Film(play, Track(*film[:-1]), film[-1]) for play, film in zip(part, saved, strict=True)]

    films = []
    with ThreadPoolExecutor(2) as pool, progress("Filming", len(firsts)) as advance:
        for part in pool.map(films_from, firsts):
            films += part
            advance()
    return films


def train_reader(reader: Reader, films: Sequence[Film], steps: int, rate: float, seed: int) -> None:
    """Teach each goal's true progress, and whether it holds, at `rate` times the usual learning rate."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    film_chances = chances([film.play for film in films])
    reader.train()
    optimizer = torch.optim.AdamW(reader.parameters(), _LEARNING_RATE, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE * rate, total_steps=steps, pct_start=0.1)
    with progress("Training the reader", steps) as advance:
        for _ in range(steps):
            length = rng.choice([8, 16, _FRAMES, 32], p=[0.1, 0.2, 0.4, 0.3])
            chosen = rng.choice(len(films), _BATCH_SIZE, p=film_chances)
            examples = [_example(films[number], length, rng) for number in chosen]
            holds, unmet = reader([evidence for evidence, _ in examples])
            values = torch.tensor(np.stack([values for _, values in examples]), dtype=torch.float32)
            is_met = (values == 1).float()
            surprise = F.binary_cross_entropy_with_logits(holds, is_met, reduction="none")
            error = ((1 - is_met) * (unmet - values).square()).mean()
            optimizer.zero_grad()
            (10 * error + surprise.mean() + 0.3 * surprise[:, -1].mean()).backward()
            torch.nn.utils.clip_grad_norm_(reader.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            advance(f"error {error.sqrt():.3f}")
    reader.eval()


def _film(play: Play, detector: Detector, rng: np.random.Generator) -> Film:
    survey = survey_of(play.task)
    truth = survey.read(play.states, play.fixtures, play.zone_shift)
    moments = resampled_frames(len(play.states), _FRAMES)
    states = play.states[moments]
    # Many recorders keep the frame before each step, and so none that shows the success.
    states[-1] += rng.choice([0, 0.5, 1]) * (play.states[-2:][0] - states[-1])
    size = int(rng.choice([64, 128, 224], p=[0.1, 0.2, 0.7]))
    frames = np.stack([survey.draw(qpos, play.fixtures, size) for qpos in states])
    if size == 224 and rng.random() < 0.6:
        frames = _compressed(frames)

    classes = [CLASS_OF_KIND.get(landmark.kind) for landmark in survey.landmarks]
    found = find_tracks(detector, resized(frames), sorted({number for number in classes if number is not None}))
    tracks = [
        zone_at(start[:2], like=found[0][0])
        if number is None
        else min(found[number], key=lambda track: np.linalg.norm(track.positions[0] - start))
        for number, start in zip(classes, truth.positions[0], strict=True)
    ]
    return Film(play, stacked(tracks), truth.values[moments])


def _compressed(frames: np.ndarray) -> np.ndarray:
    video = io.BytesIO()
    writer = VideoWriter(video, 10, frames.shape[1], frames.shape[2], exact=False)
    writer.write(frames)
    writer.close()
    with av.open(io.BytesIO(video.getvalue()), "r") as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def _example(film: Film, length: int, rng: np.random.Generator) -> tuple[Evidence, np.ndarray]:
    survey = survey_of(film.play.task)
    index = _some_goal(survey, film.play, rng)
    subject, place, term = survey.goals[index]
    frames = _edit(length, rng)
    tracks = [film.tracks.take(landmark) for landmark in (0, subject, place)]
    if subject != place:
        tracks[:2] = misperceived(tracks[0], tracks[1], survey.eye, rng)
    tracks = [track.take(frames) for track in tracks]
    place_class = CLASS_OF_KIND.get(survey.landmarks[place].kind, ZONE)
    if place_class == ZONE:
        tracks[2].positions[:, :2] += rng.normal(0, _ZONE_METRES, 2)
    action = term["kind"] if subject == place else "put"
    return Evidence(action, place_class, *tracks), film.values[frames, index]


def _some_goal(survey: Survey, play: Play, rng: np.random.Generator) -> int:
    """Return a goal that was played, or one with its subject or its place: a wrong object, or a wrong place."""
    played = int(rng.choice(play.goals))
    if rng.random() < _OWN_SHARE:
        return played
    subject, place, _ = survey.goals[played]
    if rng.random() < 0.25:
        return int(rng.integers(len(survey.goals)))
    key, landmark = (0, subject) if rng.random() < 0.4 else (1, place)
    return int(rng.choice([index for index, goal in enumerate(survey.goals) if goal[key] == landmark]))


def _edit(length: int, rng: np.random.Generator) -> np.ndarray:
    """Return `length` frame numbers: of the whole film, or cut short, reversed, or going to and fro."""
    last = _FRAMES - 1
    kind = rng.choice(["whole", "cut", "reversed", "loops"], p=[0.7, 0.12, 0.1, 0.08])
    turns_of: dict[str, list] = {
        "whole": [0, last],
        "cut": [0, rng.integers(last)],
        "reversed": [last, 0],
        "loops": [0, *np.tile(rng.integers(last, size=2), rng.integers(1, 4))],
    }
    turns = turns_of[kind]
    return np.interp(np.linspace(0, len(turns) - 1, length), np.arange(len(turns)), turns).round().astype(int)
