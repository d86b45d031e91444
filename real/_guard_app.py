"""Pack the guard and its profile into one file that Python runs, so that the robot's computer installs nothing."""

import zipfile
from importlib.resources import files
from pathlib import Path

from vla_rl._support.files import atomic
from vla_rl.real._profile import Profile

_MODULES = ("_guard", "_guard_node", "_limits", "_node", "_operator", "_profile", "_rotations")


def write_guard(profile: Profile, path: Path) -> None:
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as app:
        main = f"from vla_rl.real._guard_node import main\n\nraise SystemExit(main({profile.values!r}))\n"
        app.writestr("__main__.py", main)
        app.writestr("vla_rl/__init__.py", "")
        app.writestr("vla_rl/_support/__init__.py", "")
        app.writestr("vla_rl/_support/errors.py", files("vla_rl._support").joinpath("errors.py").read_bytes())
        for name in ("__init__", *_MODULES):
            app.writestr(f"vla_rl/real/{name}.py", files("vla_rl.real").joinpath(f"{name}.py").read_bytes())
