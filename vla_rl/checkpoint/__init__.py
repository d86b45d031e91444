"""Save and load policies: vla-rl's own checkpoints, those of a user's class, and published ones.

A checkpoint says how to rebuild a policy, and holds its weights; of a pretrained one, only those that training changed.
It never decides what is imported: a class of the user's is built only if the caller names it.
"""

from vla_rl._nn.devices import resolve_device as resolve_device
from vla_rl.checkpoint._custom import construct as construct
from vla_rl.checkpoint._custom import new_policy
from vla_rl.checkpoint._file import FILE as FILE
from vla_rl.checkpoint._file import FORMAT as FORMAT
from vla_rl.checkpoint._file import TRAINER as TRAINER
from vla_rl.checkpoint._file import Stored as Stored
from vla_rl.checkpoint._file import read as read
from vla_rl.checkpoint._loading import build as build
from vla_rl.checkpoint._loading import find_vlm as find_vlm
from vla_rl.checkpoint._loading import fits_other_robots as fits_other_robots
from vla_rl.checkpoint._loading import load_policy
from vla_rl.checkpoint._loading import restore as restore
from vla_rl.checkpoint._loading import saved_class as saved_class
from vla_rl.checkpoint._nested import algorithm_state as algorithm_state
from vla_rl.checkpoint._nested import pack as pack
from vla_rl.checkpoint._nested import unpack as unpack
from vla_rl.checkpoint._saving import check_savable as check_savable
from vla_rl.checkpoint._saving import export_policy, save_policy
from vla_rl.checkpoint._saving import fingerprint as fingerprint
from vla_rl.checkpoint._saving import stored_tensors as stored_tensors
from vla_rl.checkpoint._saving import write as write

__all__ = ["export_policy", "load_policy", "new_policy", "save_policy"]
