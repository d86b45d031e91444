"""What a user is told about a progress model of their own."""

import numpy as np
import pytest
import torch

from vla_rl import UserError
from vla_rl.progress import Judge

PAIRS = np.array([[0, 1], [1, 2]])


def model_with(**members):
    return type("Mine", (), {"progress": lambda self, clip, instruction: np.linspace(0, 1, len(clip))} | members)()


def returning(value):
    return lambda self, *arguments: value


def use_every_member(judge, clip):
    judge.success(clip, "go", judge.progress(clip, "go"))
    judge.backward_progress(clip, "go")
    if judge.has_pair_scores:
        judge.pair_scores(clip, PAIRS, "go")
    if judge.can_embed:
        judge.embed(clip)
    return judge.usage


def test_progress_alone_is_enough(grey_clip):
    judge = Judge(model_with())
    assert (judge.max_frames, judge.image_size, judge.trained_on, judge.usage) == (64, None, {}, {})
    assert not judge.has_pair_scores and not judge.can_embed
    assert judge.choose_cameras(["front", "wrist"]) == ["front"]
    assert judge.success(grey_clip([0, 1]), "go", np.array([0, 0.8])) == pytest.approx(0.5)


def test_optional_members_are_passed_on_and_may_return_tensors(grey_clip):
    tensor = torch.tensor([0, 0.5, torch.inf], dtype=torch.bfloat16, requires_grad=True)
    model = model_with(
        progress=returning(tensor),
        success=returning(tensor[1]),
        pair_scores=returning([0.25, 0.5]),
        embed=returning(np.ones(4, np.float32)),
        cameras=["wrist"],
        trained_on={"tasks": ["libero_goal/1"]},
    )
    judge = Judge(model)
    clip = grey_clip([0, 1, 2])
    np.testing.assert_equal(judge.progress(clip, "go"), [0, 0.5, np.nan])
    assert judge.success(clip, "go", None) == 0.5
    assert judge.pair_scores(clip, PAIRS, "go").tolist() == [0.25, 0.5]
    assert judge.embed(clip).dtype == np.float32
    assert judge.choose_cameras(["front", "wrist"]) == ["wrist"]
    assert judge.trained_on == {"tasks": ["libero_goal/1"]}


@pytest.mark.parametrize(
    ("members", "said"),
    [
        ({"progress": None}, r"Mine lacks `progress\(clip, instruction\)`"),
        ({"max_frames": "many"}, "Mine.max_frames must be a whole number of at least 2"),
        ({"image_size": (64, 64)}, "Mine.image_size must be a whole number"),
        ({"concurrency": 0}, "Mine.concurrency must be"),
        ({"cameras": "wrist"}, "Mine.cameras must be a tuple of names"),
        ({"trained_on": ["libero_goal/1"]}, "Mine.trained_on must be a dict"),
        ({"usage": 3}, "Mine.usage must be a dict"),
        ({"success": 0.8}, "Mine.success must be a method"),
        ({"progress": returning(None)}, "Mine.progress returned None"),
        ({"progress": returning(["a", "b", "c"])}, "Mine.progress must return numbers"),
        ({"progress": returning(np.zeros((3, 1)))}, r"Mine.progress returned shape \[3, 1\] for 3 frames"),
        ({"swapped_progress": returning([0])}, r"Mine.swapped_progress returned shape \[1\] for 3 frames"),
        ({"success": returning(np.zeros(3))}, r"Mine.success returned shape \[3\]. Give one number"),
        ({"pair_scores": returning(0.5)}, r"Mine.pair_scores returned shape \[\] for 2 pairs"),
        ({"embed": returning(np.zeros((3, 4)))}, r"Mine.embed returned shape \[3, 4\]. Give one vector"),
        ({"embed": returning([0, np.nan])}, "Mine.embed returned NaN"),
    ],
)
def test_a_faulty_member_is_named(grey_clip, members, said):
    with pytest.raises(UserError, match=said) as caught:
        use_every_member(Judge(model_with(**members)), grey_clip([0, 1, 2]))
    assert caught.type is UserError  # it stops the run, where Unusable would only lose an episode
