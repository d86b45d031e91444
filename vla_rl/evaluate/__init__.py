"""Score an actor under a published protocol, or a critic against the simulator. Compare and replay stored scores."""

from vla_rl.evaluate._compare import compare_results
from vla_rl.evaluate._evaluate import MakeEnv as MakeEnv
from vla_rl.evaluate._evaluate import evaluate
from vla_rl.evaluate._films import add_video as add_video
from vla_rl.evaluate._playing import gather_episodes as gather_episodes
from vla_rl.evaluate._playing import play as play
from vla_rl.evaluate._playing import play_share as play_share
from vla_rl.evaluate._playing import summarise as summarise
from vla_rl.evaluate._protocol import evaluation_specs as evaluation_specs
from vla_rl.evaluate._protocol import protocol_record as protocol_record
from vla_rl.evaluate._q_audit import audit_critic
from vla_rl.evaluate._replay import replay

__all__ = ["audit_critic", "compare_results", "evaluate", "replay"]
