import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's working directory with their module, `my_parts`, which is neither installed nor on the path."""
    shutil.copy(Path(__file__).with_name("my_parts.py"), tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield tmp_path
    sys.modules.pop("my_parts", None)


@pytest.fixture
def contents():
    """Every file and folder beneath a folder, with each file's bytes and time."""

    def read(folder):
        return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}

    return read
