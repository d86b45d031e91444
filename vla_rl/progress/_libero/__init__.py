"""`model=libero`: it finds the things that an instruction names in each frame, and reads progress from their paths."""

from collections.abc import Mapping
from pathlib import Path


def fit_libero(first: Path, second: Path, episodes: Mapping[str, int], left_out: Mapping[str, int], seed: int) -> None:
    """Make the model from so many episodes of each task's scene: without `left_out` in `first`, and with in `second`.

    It serves `scripts/reproduce`, and is no part of the stable API.
    """
    from vla_rl.progress._libero.training.fitting import fit  # brings the simulator

    fit(first, second, episodes, left_out, seed)
