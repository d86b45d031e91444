"""Recorded episodes: data sets, videos and stills, read as they are needed."""

from vla_rl.data._curation import CURATION_FORMAT as CURATION_FORMAT
from vla_rl.data._curation import read_curation as read_curation
from vla_rl.data._described import by_data_set as by_data_set
from vla_rl.data._described import check_orientation as check_orientation
from vla_rl.data._frames import Frames as Frames
from vla_rl.data._frames import Lesson as Lesson
from vla_rl.data._frames import decoded as decoded
from vla_rl.data._frames import read_framed as read_framed
from vla_rl.data._layout import FLIPS as FLIPS
from vla_rl.data._layout import Layout as Layout
from vla_rl.data._layout import as_numbers as as_numbers
from vla_rl.data._layout import find_layout as find_layout
from vla_rl.data._layout import read_instructions as read_instructions
from vla_rl.data._layout import read_steps as read_steps
from vla_rl.data._layout import scene_of as scene_of
from vla_rl.data._lerobot.writer import Film as Film
from vla_rl.data._lerobot.writer import LeRobotWriter as LeRobotWriter
from vla_rl.data._recording import Conventions as Conventions
from vla_rl.data._recording import Recording
from vla_rl.data._recording import stretch as stretch
from vla_rl.data._redrawn import Redrawn as Redrawn
from vla_rl.data._sources import read_episodes

__all__ = ["Recording", "read_episodes"]
