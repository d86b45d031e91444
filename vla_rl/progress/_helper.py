"""A VLM that is asked for advice, plans or comparisons. Its answers are data, and nothing in them is ever run."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from vla_rl._settings.models import HelperSettings
from vla_rl.progress._vlm.model import VLMModel
from vla_rl.progress._vlm.prompts import builtin_template, escape_tags, fill
from vla_rl.progress._vlm.queries import Answer, Decoding, Query, shorten

Reading = TypeVar("Reading")

_TRIES = 3


class Helper(VLMModel):
    """Asks through the same back ends and cache as the progress models do."""

    complaint = ""  # about the last answer that did not parse

    def __post_init__(self) -> None:
        super().__post_init__()
        self._connect()

    @classmethod
    def of(cls, settings: HelperSettings) -> "Helper":
        """Return the helper that a part's settings name."""
        return cls(vlm=settings.vlm, endpoint=settings.endpoint, api_key_env=settings.api_key_env)

    def ask(
        self,
        template: str,
        read: Callable[[str], Reading],
        images: Sequence[np.ndarray] | np.ndarray = (),
        max_tokens: int = 16,
        seed: int = 0,
        **slots: Any,
    ) -> Reading | None:
        """Return what `read` makes of the answer to a built-in prompt. A `seed` other than 0 samples.

        `read` raises `ValueError` to refuse an answer. The VLM is then told why and asked again, twice at most.
        """

        def complaint_about(answer: Answer) -> str:
            try:
                read(answer.text)
            except ValueError as error:
                return answer.rejected or str(error)
            return answer.rejected or ""

        texts = {name: escape_tags(str(value)) for name, value in slots.items()}
        question = builtin_template(template)
        decoding = Decoding(max_tokens, temperature=1.0 if seed else 0.0)
        for attempt in range(_TRIES):
            again = "\nYour last answer could not be used. {complaint}" if attempt else ""
            prompt = fill(question + again, list(images), **texts, complaint=escape_tags(self.complaint))
            (answer,) = self._ask([Query(prompt, decoding, seed)], lambda answer: not complaint_about(answer))
            if not complaint_about(answer):
                return read(answer.text)
            self._count(unparsed=1)
            self.complaint = f"{complaint_about(answer)} It was: {shorten(answer.text)}"
        return None
