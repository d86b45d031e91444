"""A contact sheet: a few moments of a few episodes, with a row for each camera."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from vla_rl._support.files import atomic
from vla_rl.data import Recording
from vla_rl.data_sets._episodes import evenly_spaced
from vla_rl.data_sets._survey import Survey

_MAX_EPISODES = 12
_MAX_CAMERAS = 4
_MOMENTS = 6
_MAX_CAPTION = 150  # characters
# In pixels:
_CELL = (160, 120)
_MARGIN = 4
_CAPTION_HEIGHT = 20
_FONT_SIZE = 13

_OUTCOMES = {True: "success", False: "failure", None: "outcome unknown"}


def write_sheet(path: Path, episodes: Sequence[tuple[Recording, Survey]]) -> None:
    """Write a PNG of some of these readable episodes, which have cameras. Half its room is for those with problems."""
    doubtful = [index for index, (_, found) in enumerate(episodes) if found.problems]
    clean = [index for index, (_, found) in enumerate(episodes) if not found.problems]
    shown = _spread(doubtful, max(_MAX_EPISODES // 2, _MAX_EPISODES - len(clean)))
    shown += _spread(clean, _MAX_EPISODES - len(shown))
    rows = []
    for index in sorted(shown):
        episode, found = episodes[index]
        rows += [_row(episode, found, camera) for camera in episode.cameras[:_MAX_CAMERAS]]

    sheet = Image.new("RGB", (rows[0].width, len(rows) * rows[0].height))
    for position, row in enumerate(rows):
        sheet.paste(row, (0, position * row.height))
    with atomic(path) as scratch:
        sheet.save(scratch, "PNG")


def _spread(indices: list[int], count: int) -> list[int]:
    return [indices[position] for position in evenly_spaced(len(indices), count)]


def _row(episode: Recording, found: Survey, camera: str) -> Image.Image:
    """Frames keep their shape, and the way up in which they are read."""
    width, height = _CELL
    row = Image.new("RGB", (_MOMENTS * (width + _MARGIN) + _MARGIN, _CAPTION_HEIGHT + height + _MARGIN), "white")
    for column, frame in enumerate(episode.frames(camera, evenly_spaced(found.length, _MOMENTS))):
        row.paste(
            ImageOps.contain(Image.fromarray(frame), _CELL), (_MARGIN + column * (width + _MARGIN), _CAPTION_HEIGHT)
        )

    kinds = dict.fromkeys(problem["kind"].replace("_", " ") for problem in found.problems)
    parts = [found.name, camera, _OUTCOMES[found.success], *kinds, episode.instruction]
    caption = " ".join(" | ".join(filter(None, parts)).split())[:_MAX_CAPTION]
    colour = "firebrick" if kinds else "black"
    ImageDraw.Draw(row).text((_MARGIN, _MARGIN), caption, colour, ImageFont.load_default(_FONT_SIZE))
    return row
