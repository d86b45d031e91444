"""The grammar of `model=libero`, against the goals in LIBERO's own task files."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import Unusable
from vla_rl.progress._libero.instructions import DIRECTIONS, Goal, Reference, parse
from vla_rl.progress._libero.landmarks import CLASS_OF_KIND, CLASSES, LIDS
from vla_rl.sim._scenes.assets import package_dir
from vla_rl.sim._scenes.starts import reword
from vla_rl.sim.tasks import resolve_tasks

TASKS = resolve_tasks(["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"])
BOWL = Reference(("black bowl", "white bowl"))
PLATE = Reference(("plate",))
KNOB = Reference(("knob",))


def stated_goals(task):
    """Each predicate of the task's file, as its verb and the classes that it names. A zone has the class None."""
    text = (package_dir("libero") / "libero" / "bddl_files" / task.suite / f"{task.stem}.bddl").read_text()
    goals = set()
    for predicate in re.findall(r"\(([^()]+)\)", text.lower().partition("(:goal")[2]):
        verb, *names = predicate.split()
        kinds = [re.sub(r"_\d+(?=_|$)", "", name) for name in names]
        if len(kinds) == 1:
            kinds = [{"flat_stove": "flat_stove_button", "microwave": "microwave_microjoint"}.get(kinds[0], kinds[0])]
        classes = [CLASSES[CLASS_OF_KIND[kind]] if kind in CLASS_OF_KIND else None for kind in kinds]
        goals.add(("put" if len(classes) == 2 else verb, classes[0], classes[-1]))
    return goals


def test_every_official_instruction_gives_the_goals_of_its_task_file():
    for task in TASKS:
        stated = stated_goals(task)
        stated -= {("open", LIDS.get(place), LIDS.get(place)) for verb, _, place in stated if verb == "put"}
        if "turn on" not in task.instruction:  # two tasks ask for a stove to stay on, and do not say so
            stated -= {("turnon", "knob", "knob")}
        goals = parse(task.instruction)
        found = {
            ("put", subject, None) if goal.action in DIRECTIONS else (goal.action, subject, place)
            for goal in goals
            for subject in goal.subject.classes
            for place in goal.place.classes
        }
        assert stated <= found and len(goals) == len(stated), task.instruction


def test_rewordings_and_other_spellings_read_alike():
    rng = np.random.default_rng(0)
    for task in TASKS:
        assert parse(reword(task.instruction, rng)) == parse(task.instruction)
        assert parse(f" {task.instruction.title().replace(' ', '_')}.\n") == parse(task.instruction)


@pytest.mark.parametrize(
    ("instruction", "goals"),
    [
        ("take the bowl to the plate", [Goal("put", BOWL, PLATE)]),
        ("pick up the bowl and place on the plate", [Goal("put", BOWL, PLATE)]),
        ("switch the stove off", [Goal("turnoff", KNOB, KNOB)]),
        ("put the bowl behind the plate", [Goal("back", BOWL, PLATE)]),
        ("put both bowls on the plate", [Goal("put", Reference(BOWL.classes, "both"), PLATE)]),
        (
            "put both the bowl and the milk on the plate",
            [Goal("put", BOWL, PLATE), Goal("put", Reference(("milk",)), PLATE)],
        ),
        (
            "put the bowl on the plate and the milk on top of the microwave",
            [Goal("put", BOWL, PLATE), Goal("put", Reference(("milk",)), Reference(("microwave top",)))],
        ),
    ],
)
def test_worked_examples(instruction, goals):
    assert list(parse(instruction)) == goals


@pytest.mark.parametrize(
    ("words", "official"),
    [
        ("move the plate to the stove's front", "push the plate to the front of the stove"),
        ("open the wooden cabinet\u2019s middle drawer", "open the middle drawer of the cabinet"),
        ("put the bowl on the cabinet's top", "put the bowl on top of the cabinet"),
        ("put the milk to the black bowl's left side", "put the milk to the left of the black bowl"),
        ("put the book in the caddy's back compartment", "put the book in the back compartment of the caddy"),
        ("put the mug in the microwave and close the door", "put the mug in the microwave and close it"),
    ],
)
def test_possessives_and_doors_read_as_liberos_own_words_do(words, official):
    assert parse(words) == parse(official)


@pytest.mark.parametrize(
    ("instruction", "reason"),
    [
        ("fold the towel", "none of its verbs"),
        ("put the banana on the plate", "does not know"),
        ("pick up the milk", "where to put"),
        ("don't put the bowl on the plate", "negations"),
        ("open the basket", "cannot be opened"),
        ("put the bowl next to the plate", "next to"),
        ("put " * 101, "more than 100 words"),
    ],
)
def test_what_it_cannot_judge_is_refused_with_the_reason(instruction, reason):
    with pytest.raises(Unusable, match=reason):
        parse(instruction)


def test_a_skipped_word_is_named_once(capsys):
    for _ in range(2):
        assert parse("put the blue bowl on the plate") == (Goal("put", BOWL, PLATE),)
    assert "".join(capsys.readouterr()).count("know: blue") == 1


@given(st.lists(st.sampled_from(sorted({word for task in TASKS for word in task.instruction.split()})), max_size=14))
def test_any_words_give_goals_or_a_refusal(words):
    try:
        goals = parse(" ".join(["put", *words]))
    except Unusable as error:
        assert "Word it as LIBERO does" in str(error) and "unpack" not in str(error)
    else:
        assert goals and all(set(goal.subject.classes + goal.place.classes) <= set(CLASSES) for goal in goals)
