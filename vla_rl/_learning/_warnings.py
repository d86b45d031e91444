"""Signs, in a run's metrics, that it is learning nothing or the wrong thing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vla_rl._support.errors import UserError

_TREND = 4  # iterations on each side of the comparison that looks for a reward being exploited
_SOLVED = 0.95  # from this success rate on, there is no room for it to rise


def exploitation(rows: Sequence[dict[str, Any]]) -> str | None:
    """Return a warning if reward has clearly risen of late while true success has not."""
    rows = [row for row in rows if "return" in row][-2 * _TREND :]
    if len(rows) < 2 * _TREND:
        return None
    returns = np.reshape([row["return"] for row in rows], (2, _TREND))
    successes = np.reshape([row["sampled_success"] for row in rows], (2, _TREND))
    return_before, return_after = returns.mean(1)
    success_before, success_after = successes.mean(1)
    standard_error = np.sqrt(returns.var(1, ddof=1).sum() / _TREND)
    reward_rose = return_after - return_before > 2 * standard_error
    if not reward_rose or success_after > success_before or success_before > _SOLVED:
        return None
    return (
        f"reward rose from {return_before:.2f} to {return_after:.2f} while true success went from "
        f"{success_before:.0%} to {success_after:.0%}. The policy may be exploiting the reward."
    )


def check_signal(rows: Sequence[dict[str, Any]]) -> None:
    """Stop a run whose algorithm has reported a `signal` of 0 in every iteration."""
    if any(row.get("signal", 1) for row in rows):
        return
    if all(row.get("sampled_success") == 1 for row in rows):
        remedy = "every episode succeeded. Choose a harder setting, such as env.shift or env.perturb"
    else:
        remedy = "it may never succeed. Check that it was cloned for these tasks, try reward=stage, or raise patience"
    raise UserError(f"No reward variance in {len(rows)} iterations, so there is nothing to learn from: {remedy}.")
