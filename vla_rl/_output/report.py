"""report.html: one file with a run's scores, curves and videos."""

import base64
import io
import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from itertools import cycle
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from PIL import Image

from vla_rl._output.video import VideoWriter
from vla_rl._support.files import write_text
from vla_rl._support.ranks import leads

_CLIP_HEIGHT = 160
_MOVE_CURSOR = "this.nextSibling.lastChild.style.translate = 240 * this.currentTime / this.duration + 'px'"
_COLOURS = ("#0969da", "#cf222e", "#1a7f37", "#8250df", "#bc4c00", "#1b7c83")


class Report:
    """Every method escapes the text that it is given."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._parts: list[str] = []

    def heading(self, text: str) -> None:
        self._parts.append(f"<h2>{escape(text)}</h2>")

    def paragraph(self, text: str) -> None:
        self._parts.append(f"<p>{escape(text)}</p>")

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        def line(tag: str, cells: Sequence[object]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

        self._parts.append(f"<table>{line('th', header)}{''.join(line('td', row) for row in rows)}</table>")

    def curves(self, rows: Sequence[dict[str, float]], panels: dict[str, Sequence[str]], x: str) -> None:
        """One plot for each panel that has data: its title, and the metrics that it shows against metric `x`."""
        from matplotlib.figure import Figure

        for title, names in panels.items():
            series = {name: [(row[x], row[name]) for row in rows if name in row] for name in names}
            if not any(series.values()):
                continue
            figure = Figure(figsize=(5, 2.8), layout="constrained")
            axes = figure.subplots()
            for name, points in series.items():
                if points:
                    axes.plot(*zip(*points, strict=True), marker=".", label=name.replace("_", " "))
            axes.set(title=title, xlabel=x)
            axes.grid(alpha=0.3)
            axes.legend(frameon=False)
            figure.savefig(buffer := io.BytesIO(), format="svg")
            self._parts.append(f'<figure><img alt="{escape(title)}" src="{_inline("image/svg+xml", buffer)}"></figure>')

    def image(self, path: Path, caption: str) -> None:
        source = _inline("image/png", io.BytesIO(path.read_bytes()))
        self._parts.append(f'<img alt="{escape(caption)}" src="{source}" style="max-width:100%">')
        self.paragraph(caption)

    def video(self, frames: np.ndarray, fps: int, caption: str) -> None:
        self._parts.append(f"<figure>{_video(frames, fps)}<figcaption>{escape(caption)}</figcaption></figure>")

    def clip(self, frames: np.ndarray, curves: dict[str, np.ndarray], caption: str) -> None:
        """A small video beside curves that have a value, or NaN, for each of its frames."""
        height, width = frames.shape[1:3]
        size = (max(round(_CLIP_HEIGHT * min(width / height, 3) / 2), 1) * 2, _CLIP_HEIGHT)
        small = np.array([np.asarray(Image.fromarray(frame).resize(size)) for frame in frames])
        video = _video(small, int(np.clip(len(frames) / 6, 2, 30)), _MOVE_CURSOR)
        keys = "".join(
            f'<span style="color:{colour}">{escape(name)}</span> ' for name, colour in zip(curves, cycle(_COLOURS))
        )
        figcaption = f"<figcaption>{escape(caption)}<br>{keys if len(curves) > 1 else ''}</figcaption>"
        self._parts.append(f'<figure class="clip">{video}{_plot(list(curves.values()))}{figcaption}</figure>')

    def details(self, title: str, value: Any) -> None:
        text = escape(json.dumps(value, indent=2, ensure_ascii=False))
        self._parts.append(f"<details><summary>{escape(title)}</summary><pre>{text}</pre></details>")

    def append(self, heading: str, other: "Report") -> None:
        """Another's parts under this heading, or nothing if it has none."""
        if other._parts:
            self.heading(heading)
            self._parts += other._parts

    def write(self, out: Path) -> None:
        if not leads():
            return
        template = Template(files("vla_rl.assets").joinpath("report.html").read_text())
        write_text(out / "report.html", template.substitute(title=escape(self._title), body="\n".join(self._parts)))


def _video(frames: np.ndarray, fps: int, on_time: str = "") -> str:
    writer = VideoWriter(buffer := io.BytesIO(), fps, frames.shape[1], frames.shape[2], exact=False)
    writer.write(frames)
    writer.close()
    follow = f' ontimeupdate="{on_time}"' * bool(on_time)
    return f'<video controls autoplay loop muted playsinline{follow} src="{_inline("video/mp4", buffer)}"></video>'


def _plot(curves: list[np.ndarray]) -> str:
    """Drawn by hand, so that the page can move the cursor with the video. A NaN leaves a gap."""
    low, high = np.nanmin([0, *np.concatenate(curves)]), np.nanmax([1, *np.concatenate(curves)])

    def y(value: float) -> str:
        return f"{150 - 140 * (value - low) / (high - low):.1f}"

    parts = [
        f'<path d="M0 {y(at)}H240" stroke="#d8dee4"/><text x="-14" y="{y(at)}" dy="4">{at}</text>' for at in (0, 1)
    ]
    for curve, colour in zip(curves, cycle(_COLOURS)):
        joined = np.r_[False, np.isfinite(curve[:-1])]
        points = [
            f"{'L' if joined[index] else 'M'}{240 * (index + 0.5) / len(curve):.1f} {y(value)}h0"
            for index, value in enumerate(curve)
            if np.isfinite(value)
        ]
        parts.append(
            f'<path d="{"".join(points)}" stroke="{colour}" stroke-width="2" stroke-linecap="round" fill="none"/>'
        )
    cursor = '<path d="M0 0V160" stroke="#57606a"/>'
    return f'<svg viewBox="-20 0 264 160" role="img" aria-label="Progress">{"".join(parts)}{cursor}</svg>'


def _inline(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
