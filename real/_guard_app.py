"""Pack the guard and its profile into one file that Python runs, so that the robot's computer installs nothing."""

import zipfile
from importlib.resources import files
from pathlib import Path

from vla_rl._support.errors import UserError
from vla_rl._support.files import atomic
from vla_rl.real._profile import Profile

# These must run on Python 3.10, and import only each other, NumPy and rclpy.
_MODULES = (
    "_support/errors.py",
    "real/_clock.py",
    "real/_driver.py",
    "real/_guard.py",
    "real/_guard_node.py",
    "real/_interlocks.py",
    "real/_limiter.py",
    "real/_limits.py",
    "real/_messages.py",
    "real/_node.py",
    "real/_operator.py",
    "real/_profile.py",
    "real/_profile_checks.py",
    "real/_profile_transports.py",
    "real/_rclpy.py",
    "real/_rotations.py",
    "real/_state.py",
    "real/_tool.py",
    "real/_tracking.py",
)


def write_guard(profile: Profile, path: Path) -> None:
    """Write the guard for this profile to `path`, as a zip application."""
    if profile.transport != "ros2":
        raise UserError(f"With transport: {profile.transport}, the guard runs inside `vla-rl deploy`. Just run that.")
    main = f"from vla_rl.real._guard_node import main\n\nraise SystemExit(main({profile.values!r}))\n"
    with atomic(path) as scratch, zipfile.ZipFile(scratch, "w") as app:
        app.writestr("__main__.py", main)
        for package in ("vla_rl", "vla_rl/_support", "vla_rl/real"):
            app.writestr(f"{package}/__init__.py", "")
        for module in _MODULES:
            package, name = module.split("/")
            app.writestr(f"vla_rl/{module}", files(f"vla_rl.{package}").joinpath(name).read_bytes())
