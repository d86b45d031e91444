"""The parts of `model=libero` that have no weights: geometry, tracks, and which thing the words mean."""

import numpy as np
import pytest
import torch

from vla_rl.progress._libero import grounding
from vla_rl.progress._libero.detector import GRID, unproject
from vla_rl.progress._libero.instructions import parse
from vla_rl.progress._libero.landmarks import CLASSES
from vla_rl.progress._libero.model import _kept_while_hidden
from vla_rl.progress._libero.reader import ZONE, Evidence, _features
from vla_rl.progress._libero.tracking import Track, _link
from vla_rl.progress._libero.training import misperception
from vla_rl.progress._libero.training.muon import _orthogonalised
from vla_rl.sim.survey import survey_of


def test_a_point_and_its_height_give_the_position_back():
    projection = survey_of("libero_goal/1").projection
    positions = np.random.default_rng(0).uniform([-0.3, -0.3, 0], [0.2, 0.3, 0.4], (50, 3))
    projected = np.c_[positions, np.ones(50)] @ projection.T
    points = GRID * projected[:, :2] / projected[:, 2:]
    found = unproject(*map(torch.tensor, (projection, points, positions[:, 2])))
    assert found.numpy() == pytest.approx(positions)


def test_tracks_keep_their_things_whatever_the_order_and_a_hidden_one_stays():
    sightings = np.zeros((12, 3, 8 + len(CLASSES)), np.float32)
    carried = np.linspace([0, -0.3, 0.1], [0, 0.25, 0.1], 12)
    for frame in range(12):
        sightings[frame, frame % 2, :4] = [*carried[frame], 0.9 * (frame < 10)]
        sightings[frame, 1 - frame % 2, :4] = [0.1, 0, 0, 0.95]
    moved, still = _link(sightings)
    assert moved.positions == pytest.approx(carried[[*range(10), 9, 9]])
    assert moved.confidence[10:].tolist() == [0, 0]
    assert np.ptp(still.positions, axis=0).max() == 0


def scene(**paths):
    """Tracks of two frames, from each thing's start and perhaps its end."""
    tracks = {number: [] for number in range(len(CLASSES))}
    for name, path in paths.items():
        positions = np.broadcast_to(np.array(path, float), (2, 3))
        tracks[CLASSES.index(name.rstrip("12").replace("_", " "))].append(Track(positions, *np.ones((5, 2))))
    return tracks


@pytest.mark.parametrize(
    ("words", "bowl", "fits"),
    [
        ("on the ramekin", 0, True),
        ("next to the ramekin", 1, True),
        ("on the left", 0, True),
        ("at the back", 0, True),
        ("to the right of the ramekin", 1, True),
        ("on the stove", None, False),
        ("from table center", None, False),
    ],
)
def test_a_description_picks_its_bowl_or_fits_none(words, bowl, fits):
    tracks = scene(
        black_bowl1=[-0.2, 0.2, 0.05],
        black_bowl2=[-0.18, 0.32, 0],
        ramekin=[-0.2, 0.2, 0],
        stove=[-0.26, -0.14, 0],
        plate=[0.06, 0.2, 0],
    )
    (goal,) = parse(f"pick up the black bowl {words} and place it on the plate")
    (match,) = grounding.matches(goal.subject, tracks)
    assert (match.fit > 0.5) == fits
    assert not fits or match.track is tracks[CLASSES.index("black bowl")][bowl]


@pytest.mark.parametrize(
    ("height", "fitting", "other"),
    [(0.163, "in the top drawer", "on the cabinet"), (0.226, "on the cabinet", "in the top drawer")],
)
def test_a_bowl_on_the_cabinet_is_told_from_one_in_its_top_drawer(height, fitting, other):
    tracks = scene(black_bowl=[0.02, -0.28, height], cabinet=[0.02, -0.28, 0.227], top_drawer=[0.02, -0.28, 0.191])
    goals = [parse(f"pick up the black bowl {words} and place it on the plate")[0] for words in (fitting, other)]
    assert [grounding.matches(goal.subject, tracks)[0].fit > 0.5 for goal in goals] == [True, False]


def test_a_thing_that_appears_only_late_does_not_fit():
    tracks = scene(ketchup=[0, 0.25, 0.1])
    (goal,) = parse("put the ketchup in the basket")
    assert grounding.matches(goal.subject, tracks)[0].fit == 1
    tracks[CLASSES.index("ketchup")][0].confidence[0] = 0.1
    assert grounding.matches(goal.subject, tracks)[0].fit < 0.1


@pytest.mark.parametrize(("confidence", "start", "seen"), [(0.6, 0.01, False), (0.9, 0.01, True), (0.6, 0.2, True)])
def test_a_weak_sighting_that_follows_another_grocery_is_that_grocery(confidence, start, seen):
    tracks = scene(butter=[[start, 0, 0], [0, 0.3, 0]], chocolate_pudding=[[0, 0, 0], [0, 0.3, 0]])
    tracks[CLASSES.index("butter")][0].confidence[:] = confidence
    butter, pudding = parse("put both the butter and the pudding in the basket")
    assert bool(grounding.matches(butter.subject, tracks)) == seen
    assert grounding.matches(pudding.subject, tracks)


def path(positions, confidence=1.0, held=0.0):
    ones = np.ones(len(positions))
    return Track(positions, confidence * ones, ones, held * ones, np.zeros((len(ones), 2)), np.ones((len(ones), ZONE)))


def test_the_reader_is_told_where_a_hidden_thing_would_be_if_it_stayed_or_went_with_its_place_or_the_hand():
    hand = path(np.array([[0, 0, 0.3], [0, 0, 0.1], [0, 0.1, 0.1], [0, 0.3, 0.1]]))
    drawer = path(np.array([[0, 0.4, 0], [0, 0.4, 0], [0, 0.4, 0], [0, 0.55, 0]]))
    bowl = path(np.array([[0, 0, 0], [0, 0, 0], [0, 0.12, 0], [0, -0.5, 0]]), [1, 1, 1, 0.2], [0, 1, 1, 0])
    ways = 0.2 * _features([Evidence("put", 0, hand, bowl, drawer)])[0, -1, :15].reshape(5, 3)
    assert ways[:, 1] == pytest.approx([1.05, 0.25, 0.43, 0.28, 0.25])
    assert ways[:, 2] == pytest.approx([0, -0.1, 0, 0, 0])


def test_what_is_in_a_drawer_stays_there_until_it_is_seen_again():
    bowl = path(np.zeros((6, 3)), [1, 1, 0.2, 0, 0.9, 0])
    assert _kept_while_hidden(np.array([0, 0.8, 0.9, 0.1, 0.2, 0]), bowl).tolist() == [0, 0.8, 0.9, 0.9, 0.2, 0.2]


def test_a_misjudged_height_keeps_the_start_and_the_point_in_the_picture(monkeypatch):
    monkeypatch.setattr(misperception, "_UNFAMILIAR_SHARE", 1.0)
    monkeypatch.setattr(misperception, "_LOST_SHARE", 0.0)
    survey = survey_of("libero_goal/1")
    carried = path(np.linspace([0, -0.2, 0], [-0.2, 0.2, 0.2], 12))

    def points(track):
        projected = np.c_[track.positions, np.ones(12)] @ survey.projection.T
        return projected[:, :2] / projected[:, 2:]

    for track in misperception.misperceived(carried, carried, survey.eye, np.random.default_rng(1)):
        assert track.positions[0] == pytest.approx(carried.positions[0])
        assert abs(track.positions[-1, 2] - 0.2) > 0.002
        assert points(track) == pytest.approx(points(carried))


def test_in_a_reversed_clip_the_bowl_is_the_one_that_ends_as_described():
    tracks = scene(black_bowl1=[-0.1, 0.2, 0], black_bowl2=[[0.2, 0.2, 0], [-0.2, 0.2, 0.05]], ramekin=[-0.2, 0.2, 0])
    (goal,) = parse("put the bowl on the ramekin on the plate")
    (match,) = grounding.matches(goal.subject, tracks)
    assert match.track is tracks[CLASSES.index("black bowl")][1] and match.fit < 0.01


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_muon_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ _orthogonalised(matrix) @ right.T
    assert (values - torch.eye(16)).abs().max() < 0.35
    assert (values - values.diag().diag()).abs().max() < 1e-3
