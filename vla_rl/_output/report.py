"""report.html: one file with a run's scores, curves and videos.

The libraries for plots and films are imported when they are first needed.
"""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from PIL import Image

from vla_rl._support.files import write_text
from vla_rl._support.ranks import leads

_COLOURS = ("#0969da", "#cf222e", "#1a7f37", "#8250df", "#bc4c00", "#1b7c83")
# A clip and the plot beside it, in pixels.
_CLIP_HEIGHT = 160
_PLOT_WIDTH = 240
_PLOT_MARGIN = 10
_MAX_CLIP_ASPECT = 3
_CLIP_SECONDS = 6
_MOVE_CURSOR = f"this.nextSibling.lastChild.style.translate = {_PLOT_WIDTH} * this.currentTime / this.duration + 'px'"


class Report:
    """A page, built from top to bottom. Every method escapes the text that it is given."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.parts: list[str] = []  # of HTML

    def heading(self, text: str) -> None:
        """Begin a section."""
        self.parts.append(f"<h2>{escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        """Add a paragraph."""
        self.parts.append(f"<p>{escape(text)}</p>")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        """Add a table."""
        body = "".join(_table_row("td", row) for row in rows)
        self.parts.append(f"<table>{_table_row('th', header)}{body}</table>")

    def curves(self, rows: Sequence[dict[str, float]], panels: Mapping[str, Sequence[str]], x: str) -> None:
        """Add a plot for each panel that has data. `panels` maps its title to the metrics that it shows against `x`.

        A metric NAME gets a band if the rows also have NAME_low and NAME_high.
        """
        from matplotlib.figure import Figure

        for title, names in panels.items():
            logged = [name for name in names if any(name in row for row in rows)]
            if not logged:
                continue
            figure = Figure(figsize=(5, 2.8), layout="constrained")
            axes = figure.subplots()
            for name in logged:
                own = [row for row in rows if name in row]
                along = [row[x] for row in own]
                (line,) = axes.plot(along, [row[name] for row in own], marker=".", label=name.replace("_", " "))
                if all(f"{name}_low" in row for row in own):
                    low = [row[f"{name}_low"] for row in own]
                    high = [row[f"{name}_high"] for row in own]
                    axes.fill_between(along, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
            axes.set(title=title, xlabel=x.replace("_", " "))
            axes.grid(alpha=0.3)
            axes.legend(frameon=False)
            svg = io.BytesIO()
            figure.savefig(svg, format="svg")
            source = _data_url("image/svg+xml", svg.getvalue())
            self.parts.append(f'<figure><img alt="{escape(title)}" src="{source}"></figure>')

    def image(self, path: Path, caption: str) -> None:
        """Add a PNG file, as wide as the page allows."""
        source = _data_url("image/png", path.read_bytes())
        self.parts.append(f'<img alt="{escape(caption)}" src="{source}" style="max-width:100%">')
        self.paragraph(caption)

    def still(self, frame: np.ndarray, caption: str) -> None:
        """Add one frame, uint8 [h, w, 3]."""
        from vla_rl._output.media import encode_still

        image = f'<img alt="{escape(caption)}" src="{_data_url("image/png", encode_still(frame))}">'
        self.parts.append(f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>")

    def video(self, frames: np.ndarray, fps: int, caption: str) -> None:
        """Add a film of uint8 [T, h, w, 3]."""
        from vla_rl._output.media import encode_film

        video = _video_tag(encode_film(frames, fps))
        self.parts.append(f"<figure>{video}<figcaption>{escape(caption)}</figcaption></figure>")

    def clip(self, frames: np.ndarray, curves: dict[str, np.ndarray], caption: str) -> None:
        """Add a small video beside curves that have a value, or NaN, for each of its frames."""
        from vla_rl._output.media import encode_clip

        aspect = min(frames.shape[2] / frames.shape[1], _MAX_CLIP_ASPECT)
        width = 2 * max(round(_CLIP_HEIGHT * aspect / 2), 1)
        small = np.array([np.asarray(Image.fromarray(frame).resize((width, _CLIP_HEIGHT))) for frame in frames])
        fps = int(np.clip(len(frames) / _CLIP_SECONDS, 2, 30))
        video = _video_tag(encode_clip(small, fps), f' ontimeupdate="{_MOVE_CURSOR}"')
        legend = _legend(list(curves)) if len(curves) > 1 else ""
        figcaption = f"<figcaption>{escape(caption)}<br>{legend}</figcaption>"
        self.parts.append(f'<figure class="clip">{video}{_plot(list(curves.values()))}{figcaption}</figure>')

    def details(self, title: str, value: Any) -> None:
        """Add plain data as JSON, folded away under `title`."""
        text = escape(json.dumps(value, indent=2, ensure_ascii=False))
        self.parts.append(f"<details><summary>{escape(title)}</summary><pre>{text}</pre></details>")

    def append(self, heading: str, other: "Report") -> None:
        """Add another report's parts under this heading, or nothing if it has none."""
        if other.parts:
            self.heading(heading)
            self.parts += other.parts

    def write(self, out: Path) -> None:
        """Write `out`/report.html, on the first rank."""
        if not leads():
            return
        template = Template(files("vla_rl.assets").joinpath("report.html").read_text())
        write_text(out / "report.html", template.substitute(title=escape(self.title), body="\n".join(self.parts)))


def _table_row(tag: str, cells: Sequence[object]) -> str:
    html = "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)
    return f"<tr>{html}</tr>"


def _video_tag(mp4: bytes, attributes: str = "") -> str:
    return f'<video controls autoplay loop muted playsinline{attributes} src="{_data_url("video/mp4", mp4)}"></video>'


def _legend(names: list[str]) -> str:
    return "".join(
        f'<span style="color:{colour}">{escape(name)}</span> ' for name, colour in zip(names, cycle(_COLOURS))
    )


def _plot(curves: list[np.ndarray]) -> str:
    """Return an SVG that is drawn by hand, so that the page can move its cursor with the video. NaN leaves a gap."""
    values = np.concatenate(curves)
    low = np.nanmin([0, *values])
    high = np.nanmax([1, *values])

    def y(value: float) -> str:
        share = (value - low) / (high - low)
        return f"{_CLIP_HEIGHT - _PLOT_MARGIN - (_CLIP_HEIGHT - 2 * _PLOT_MARGIN) * share:.1f}"

    shapes = []
    for level in (0, 1):
        shapes.append(f'<path d="M0 {y(level)}H{_PLOT_WIDTH}" stroke="#d8dee4"/>')
        shapes.append(f'<text x="-14" y="{y(level)}" dy="4">{level}</text>')
    for curve, colour in zip(curves, cycle(_COLOURS)):
        path = ""
        for index in np.flatnonzero(np.isfinite(curve)):
            command = "L" if index > 0 and np.isfinite(curve[index - 1]) else "M"
            x = _PLOT_WIDTH * (index + 0.5) / len(curve)
            path += f"{command}{x:.1f} {y(curve[index])}h0"  # h0 makes a lone point visible
        shapes.append(f'<path d="{path}" stroke="{colour}" stroke-width="2" stroke-linecap="round" fill="none"/>')
    shapes.append(f'<path d="M0 0V{_CLIP_HEIGHT}" stroke="#57606a"/>')  # the cursor, which must come last
    view = f"-20 0 {_PLOT_WIDTH + 24} {_CLIP_HEIGHT}"
    return f'<svg viewBox="{view}" role="img" aria-label="Progress">{"".join(shapes)}</svg>'


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
