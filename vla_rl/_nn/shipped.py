"""The trained models that come with the package."""

from importlib.resources import files
from pathlib import Path

POLICY = "mini-libero"
PROGRESS_MODEL = "libero"


def folder(name: str) -> Path:
    """Return the checkpoint's folder, which also holds its model card."""
    return Path(str(files("vla_rl.assets"))) / "models" / name
