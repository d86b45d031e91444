"""Policies: a backbone that reads the scene, and a head that draws action chunks."""

from vla_rl.policies._base import BasePolicy as BasePolicy
from vla_rl.policies._base import Inputs as Inputs
from vla_rl.policies._edited import Edited
from vla_rl.policies._editors import Editor as Editor
from vla_rl.policies._editors import ZoomingEditor as ZoomingEditor
from vla_rl.policies._editors import bins_of as bins_of
from vla_rl.policies._editors import centres_of as centres_of
from vla_rl.policies._embodiment import Embodiment as Embodiment
from vla_rl.policies._families import FAMILIES as FAMILIES
from vla_rl.policies._families import open_pretrained as open_pretrained
from vla_rl.policies._families import recognise as recognise
from vla_rl.policies._headed import Headed as Headed
from vla_rl.policies._heads import GaussianHead as GaussianHead
from vla_rl.policies._mini import SETTINGS as SETTINGS
from vla_rl.policies._mini import Mini
from vla_rl.policies._pretrained import Pretrained as Pretrained
from vla_rl.policies._source import Source as Source
from vla_rl.policies._source import check_tensors as check_tensors
from vla_rl.policies._vlm import VlmPolicy as VlmPolicy

__all__ = ["Edited", "Mini"]
