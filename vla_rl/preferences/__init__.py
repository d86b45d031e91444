"""Rewards from preferences: a store of compared clips, who labels them, and the models that learn from them."""

from vla_rl.preferences._fit import fit
from vla_rl.preferences._label import label
from vla_rl.preferences._labellers import Labeller as Labeller
from vla_rl.preferences._methods import Comparisons as Comparisons
from vla_rl.preferences._methods import Pebble as Pebble
from vla_rl.preferences._methods import disagreement as disagreement
from vla_rl.preferences._methods import train as train
from vla_rl.preferences._model import PreferenceModel
from vla_rl.preferences._store import Segment as Segment

__all__ = ["PreferenceModel", "fit", "label"]
