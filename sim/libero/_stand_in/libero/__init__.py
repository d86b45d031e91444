"""Answers to LIBERO's module names, for a script that `python -m vla_rl.sim.libero` runs."""

import sys
from importlib.abc import MetaPathFinder
from types import ModuleType
from typing import Any

from vla_rl.sim import libero as ours
from vla_rl.sim.libero._refusals import not_offered


def _module(name: str, original: ModuleType) -> ModuleType:
    def refuse(member: str) -> Any:
        if member.startswith("__"):
            raise AttributeError(member)
        raise ImportError(str(not_offered(f"{name}.{member}")))

    module = ModuleType(name)
    vars(module).update({member: vars(original)[member] for member in original.__all__})
    vars(module).update(__path__=[], __all__=original.__all__, __getattr__=refuse)
    sys.modules[name] = module
    parent, _, own = name.rpartition(".")
    setattr(sys.modules[parent], own, module)
    return module


class _Refuser(MetaPathFinder):
    def find_spec(self, name: str, *_: Any) -> None:
        if name.startswith("libero."):
            raise ImportError(str(not_offered(f"The module {name}")))


_module("libero.libero", ours)
_module("libero.libero.benchmark", ours.benchmark)
for _name in ("libero.libero.envs", "libero.libero.envs.env_wrapper", "libero.libero.envs.venv"):
    _module(_name, ours.envs)
sys.meta_path.insert(0, _Refuser())
