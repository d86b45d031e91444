"""A progress model's answers, saved one by one, so that a resumed command does not ask again."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from vla_rl._adapters.members import class_name
from vla_rl._output.journal import Journal
from vla_rl.progress import ClipReader, Judge

Item = TypeVar("Item")
Answer = dict[str, Any]


class Answers:
    """One model's answers in a run's journal, under `name`, and what they have cost over all of the run's starts."""

    def __init__(self, judge: Judge, journal: Journal, name: str = "answer") -> None:
        self._judge = judge
        self._journal = journal
        self._name = name
        self._started = time.monotonic()
        self._usage_at_start = judge.usage
        self._earlier: dict[str, Any] = {"usage": {}, "seconds": 0.0}

    @property
    def usage(self) -> Counter[str]:
        """The queries and tokens so far."""
        usage = self._judge.usage
        usage.subtract(self._usage_at_start)
        usage.update(self._earlier["usage"])
        return usage

    @property
    def seconds(self) -> float:
        """The time taken so far."""
        return self._earlier["seconds"] + time.monotonic() - self._started

    def map(self, ask: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[tuple[Item, Answer]]:
        """Yield each item with its answer, in order. `ask` is called only where none is saved."""

        def look_up_or_ask(numbered: tuple[int, Item]) -> tuple[str, Item, Answer | None]:
            number, item = numbered
            key = f"{self._name}-{number}"
            return key, item, None if key in self._journal else ask(item)

        for key, item, answer in self._judge.map(look_up_or_ask, enumerate(items)):
            if answer is None:
                self._earlier = self._journal.load(key)
                answer = self._earlier["answer"]
            else:
                self._journal.save(key, {"answer": answer, "usage": self.usage, "seconds": self.seconds})
            yield item, answer


def check_same_model(journal: Journal, judge: Judge) -> None:
    """Refuse to mix the answers of two classes of model in one run."""
    journal.check_same(model=class_name(judge.model))


def check_same_data(journal: Journal, reader: ClipReader) -> None:
    """Refuse to go on with other episodes than the run began with."""
    journal.check_same_episodes([recording.name for recording in reader.recordings])
