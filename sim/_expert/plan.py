"""Which part of the goal to work on now."""

import enum
from typing import NamedTuple

import numpy as np

from vla_rl.sim._expert import joints, motion, placing
from vla_rl.sim._expert.scene import Scene, Term


class _Rank(enum.IntEnum):
    """The order of work: joints while the hand is free, objects from the bottom of a stack up, the lids over them."""

    CLOSE = 0
    OPEN_OR_TURN = 1
    PLACE_SUPPORT = 2
    PLACE = 3
    CLOSE_FILLED = 4


class _Slack(NamedTuple):
    """How far short of LIBERO's "open" a lid may be, in its joint's unit, by what the hand holds."""

    lid: float
    nothing: float
    load: float


_DRAWER_SLACK = _Slack(lid=0.03, nothing=0.04, load=0.06)  # all the way out, it would hang over the things in front
_DOOR_SLACK = _Slack(lid=-0.35, nothing=-0.12, load=0.3)  # the palm needs it wider open than LIBERO does


def act(scene: Scene) -> np.ndarray:
    """Return the next action [7]."""
    term = _next_term(scene)
    subject = _subject(term)
    if any(_clings_to(scene, name, subject) for name in _handled(scene) - {subject}):
        return motion.let_go(scene)
    return joints.operate(scene, term) if "joints" in term else placing.place(scene, term)


def _next_term(scene: Scene) -> Term:
    """Return the term whose object is in the hand, or else the first unmet one, or the lid that is in its way."""
    goal = sorted(scene.meta["goal"], key=lambda term: _rank(scene, term))
    unmet = [term for term in goal if not scene.met(term)]
    for term in goal:
        in_hand = "object" in term and scene.holds(term["object"]) and not _lid_in_the_way(scene, term)
        if in_hand and not (unmet and placing.delivered(scene, term)):
            return term
    # The environment judges a substep earlier, so it can ask for one more action after the goal holds.
    term = unmet[0] if unmet else goal[-1]
    return term["lid"] if _lid_in_the_way(scene, term) else term


def _rank(scene: Scene, term: Term) -> _Rank:
    goal = scene.meta["goal"]
    if "object" in term:
        is_support = any(other["target"] == term["object"] for other in goal)
        return _Rank.PLACE_SUPPORT if is_support else _Rank.PLACE
    if term["kind"] != "close":
        return _Rank.OPEN_OR_TURN
    lids = [other["lid"] for other in goal if other["kind"] == "in_site" and other["lid"]]
    is_filled_first = any(set(lid["joints"]) & set(term["joints"]) for lid in lids)
    return _Rank.CLOSE_FILLED if is_filled_first else _Rank.CLOSE


def _lid_in_the_way(scene: Scene, term: Term) -> bool:
    if term["kind"] != "in_site" or not term["lid"] or scene.met(term):
        return False
    slack = _DRAWER_SLACK if joints.slides(scene, term["lid"]["joints"][0]) else _DOOR_SLACK
    if scene.holds(term["target"]):
        allowed = slack.lid
    elif scene.holds(term["object"]):
        allowed = slack.load
    else:
        allowed = slack.nothing
    return joints.travel_left(scene, term["lid"]) > allowed


def _subject(term: Term) -> str:
    return term["object" if "object" in term else "target"]


def _handled(scene: Scene) -> set[str]:
    """Return all that the hand may have been holding for this goal."""
    goal = scene.meta["goal"]
    return {_subject(term) for term in goal} | {term["target"] for term in goal if term.get("lid")}


def _clings_to(scene: Scene, name: str, subject: str) -> bool:
    """Return whether leaving now would drag `name` along, or flick it over."""
    if scene.holds(name):
        return True
    if scene.opening > motion.RELEASED or scene.fingers_on(subject):
        return False
    box = scene.box(name)
    around = scene.is_movable(name) and bool((np.abs(scene.hand - box.centre) < box.half + 0.005).all())
    return around or scene.fingers_on(name) > 0
