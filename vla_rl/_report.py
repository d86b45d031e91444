"""report.html: one file with a run's scores, curves and videos."""

import base64
import io
import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from vla_rl._files import write_text
from vla_rl.data._video import VideoWriter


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

    def video(self, frames: np.ndarray, fps: int, caption: str) -> None:
        writer = VideoWriter(buffer := io.BytesIO(), fps, frames.shape[1], frames.shape[2], exact=False)
        writer.write(frames)
        writer.close()
        video = f'<video controls autoplay loop muted playsinline src="{_inline("video/mp4", buffer)}"></video>'
        self._parts.append(f"<figure>{video}<figcaption>{escape(caption)}</figcaption></figure>")

    def details(self, title: str, value: Any) -> None:
        text = escape(json.dumps(value, indent=2, ensure_ascii=False))
        self._parts.append(f"<details><summary>{escape(title)}</summary><pre>{text}</pre></details>")

    def write(self, out: Path) -> None:
        template = Template(files("vla_rl.assets").joinpath("report.html").read_text())
        write_text(out / "report.html", template.substitute(title=escape(self._title), body="\n".join(self._parts)))


def _inline(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
