"""Score an actor under a published protocol."""

from vla_rl.evaluate._evaluate import MakeEnv as MakeEnv
from vla_rl.evaluate._evaluate import evaluate
from vla_rl.evaluate._evaluate import evaluation_specs as evaluation_specs
from vla_rl.evaluate._evaluate import play as play
from vla_rl.evaluate._evaluate import protocol_record as protocol_record
from vla_rl.evaluate._evaluate import summarise as summarise
from vla_rl.evaluate._films import add_video as add_video

__all__ = ["evaluate"]
