"""The papers' recipes take as many optimiser steps as the papers' own code."""

from importlib.resources import files

import numpy as np
import pytest
import torch
import yaml

from vla_rl._gpu_check.models import Model, advantages_of, draw_episodes
from vla_rl.algorithms import GRPO
from vla_rl.types import RunInfo


# Of 512 episodes, run_openvla_oft_rl_libero.sh takes 128 at a time, and siiRL's run_openvla_oft_libero_long.sh 4 x 8.
@pytest.mark.parametrize(("recipe", "steps"), [("simplevla_rl", 4), ("srpo", 16)])
def test_a_minibatch_is_counted_in_episodes(tmp_path, recipe, steps):
    settings = yaml.safe_load(files("vla_rl.configs").joinpath(f"recipe/{recipe}.yaml").read_text())["algorithm"]
    policy = Model("mini", tmp_path, full_size=False).open(torch.device("cpu"))
    algorithm = GRPO(**settings)
    algorithm.setup(policy, RunInfo())
    episodes = draw_episodes(policy, algorithm.groups * algorithm.group_size)
    assert algorithm.minibatch_episodes  # with one decision an episode, a count of decisions would give the same
    assert algorithm.update(episodes, advantages_of(episodes), np.random.default_rng(0))["updates"] == steps
