"""Learning from demonstrations: cloning, and the imitation loss that RL adds to its own."""

from vla_rl._imitation._cloning import Cloner as Cloner
from vla_rl._imitation._demonstrations import Losses as Losses
from vla_rl._imitation._demonstrations import demonstrations as demonstrations
from vla_rl._imitation._demonstrations import imitation_losses as imitation_losses
