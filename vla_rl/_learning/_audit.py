"""The audit of a reward's progress model, before it trains anything."""

import shutil
from collections.abc import Callable
from typing import Any

from vla_rl import assess
from vla_rl._learning._learner import Learner
from vla_rl._output.runs import has_saved_work
from vla_rl._support import ranks
from vla_rl._support.console import say
from vla_rl._support.errors import UserError
from vla_rl._support.files import read_json


def audit_reward(learner: Learner, mode: str, make_env: Callable[..., Any] | None) -> None:
    """Try the model on the checks that the reward rests on. `mode` is require, warn or skip.

    `make_env` gives the run's own LIBERO scene at its image size. It is None where there is no such scene.
    """
    reward = learner.reward
    rests_on_nothing = reward.audit_checks is not None and not reward.audit_checks
    if mode == "skip" or reward.progress_model is None or rests_on_nothing or not ranks.leads():
        return
    if make_env is None:
        cause = "is not audited: that needs LIBERO's expert. `vla-rl progress audit data=` can try it"
        _object(mode, f"{cause}.", "Then set audit=warn.")
        return

    out = learner.out / "audit"
    if not (out / "result.json").exists():
        if not has_saved_work(out):
            shutil.rmtree(out, ignore_errors=True)  # whatever is left of an audit that cannot go on
        assess.audit(reward.progress_model, out, make_env=make_env, examples=reward.examples, resume=True)
    checks = read_json(out / "result.json", "Delete its folder.")["checks"]
    needed = reward.audit_checks or checks
    faults = [check["fault"] for name, check in checks.items() if name in needed and check["passed"] is False]
    if faults:
        cause = f"fails its audit: {'; '.join(faults)}. See {out / 'report.html'}."
        _object(mode, cause, "Fit it on this scene, or set audit=warn.")


def _object(mode: str, cause: str, remedy: str) -> None:
    if mode == "require":
        raise UserError(f"The reward's model {cause} {remedy}")
    say(f"Warning: the reward's model {cause}")
