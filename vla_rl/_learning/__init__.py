"""The one learning loop. `train` and `deploy` each supply it with a source of episodes."""

from vla_rl._learning._audit import audit_reward as audit_reward
from vla_rl._learning._learner import Learner as Learner
from vla_rl._learning._loop import Validation as Validation
from vla_rl._learning._loop import learn as learn
from vla_rl._learning._source import Source as Source
