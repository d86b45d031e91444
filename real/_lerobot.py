"""One of lerobot's robots, and its leader arm, as a `Robot`. lerobot's own classes talk to the motors and cameras."""

import importlib
import pkgutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError
from vla_rl.real._profile import Profile
from vla_rl.types import RobotReading

_SUFFIX = ".pos"
_NOT_INSTALLED = "lerobot's robots need its environment. Run scripts/setup-lerobot, and use .venv-lerobot/bin/vla-rl."


class LeRobotArm:
    """Its positions are lerobot's, taken as degrees. A gripper's 0 to 100 are about that."""

    def __init__(self, profile: Profile) -> None:
        settings = profile.lerobot
        self._keys = [name + _SUFFIX for name in profile.joints]
        self._leader = None
        with ExitStack() as stack:
            if settings["leader"]:  # first, since connecting the arm switches its motors off for a moment
                self._leader = _connected("leader", settings["leader"], self._keys, stack)
            self._robot = _connected("robot", settings["robot"], self._keys, stack)
            # A servo that is switched on may go for a goal from long ago.
            self._robot.send_action({key: self._robot.get_observation()[key] for key in self._keys})
            self._stack = stack.pop_all()

    def read(self) -> RobotReading:
        """Return the joints and each camera's newest frame."""
        seen = self._robot.get_observation()
        joints = {key.removesuffix(_SUFFIX): float(np.radians(seen[key])) for key in seen if key.endswith(_SUFFIX)}
        return RobotReading(joints, {key: value for key, value in seen.items() if np.ndim(value) == 3})

    def send(self, target: np.ndarray) -> np.ndarray:
        """Set the motors' goals, and return them as lerobot's own limits left them."""
        return self._in_radians(
            self._robot.send_action(dict(zip(self._keys, np.degrees(target).tolist(), strict=True)))
        )

    def hold(self) -> None:
        """Do nothing: a servo holds its last goal."""

    def stop(self) -> None:
        """Disconnect."""
        self._stack.close()

    def fault(self) -> str | None:
        """Return why it cannot be commanded, if there is a reason."""
        return None if self._robot.is_connected else "it is not connected"

    def leader(self) -> np.ndarray | None:
        """Return the leader arm's joints, if the profile has one."""
        return self._in_radians(self._leader.get_action()) if self._leader else None

    def _in_radians(self, positions: Mapping[str, float]) -> np.ndarray:
        return np.radians([positions[key] for key in self._keys])


def _connected(role: str, values: dict[str, Any], keys: list[str], stack: ExitStack) -> Any:
    """Return the connected device. One that is not calibrated would be sent to the wrong angles, and is refused."""
    device = _device(role, values)
    offered = list(device.action_features)
    if set(offered) != set(keys):
        names = ", ".join(key.removesuffix(_SUFFIX) for key in offered)
        raise UserError(f"lerobot.{role} has the joints {names}. Give those as the profile's joints.")
    remedy = "Run lerobot-calibrate, and give the same id here."
    if not device.calibration:
        raise UserError(f"lerobot.{role} has no calibration in {device.calibration_fpath}. {remedy}")
    stack.callback(_disconnect, device)
    try:
        device.connect(calibrate=False)
        is_calibrated = device.is_calibrated
    except (OSError, RuntimeError) as error:
        raise UserError(f"lerobot.{role} cannot be connected: {' '.join(str(error).split())[:400]}") from None
    if not is_calibrated:
        raise UserError(f"The motors of lerobot.{role} are not calibrated as {device.calibration_fpath} says. {remedy}")
    return device


def _device(role: str, values: dict[str, Any]) -> Any:
    try:
        import draccus
        from lerobot import cameras, robots, teleoperators
    except ModuleNotFoundError:
        raise UserError(_NOT_INSTALLED) from None

    if role == "robot":
        _register(cameras, robots)
        kind, make = robots.RobotConfig, robots.make_robot_from_config
    else:
        _register(teleoperators)
        kind, make = teleoperators.TeleoperatorConfig, teleoperators.make_teleoperator_from_config
    try:
        config = draccus.decode(kind, values)
        if not vars(config).get("use_degrees", True):
            raise ValueError("limits are in radians, so use_degrees must be true")
        if "disable_torque_on_disconnect" in vars(config).keys() - values.keys():  # the arm would fall
            config.disable_torque_on_disconnect = False
        return make(config)
    except (draccus.utils.DraccusException, ImportError, TypeError, ValueError) as error:
        raise UserError(f"lerobot.{role} is not as lerobot takes it: {' '.join(str(error).split())[:400]}") from None


def _register(*packages: Any) -> None:
    """lerobot knows a `type` once its module is imported. Some need their maker's library, and are left out."""
    for package in packages:
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if module.ispkg:
                with suppress(ImportError):
                    importlib.import_module(module.name)


def _disconnect(device: Any) -> None:
    with suppress(OSError, RuntimeError):  # its port may be dead, or it never connected
        device.disconnect()
