"""A VLM's answers on disk, one file each, so that a stopped run does not pay for them again."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl._support.files import cache_dir, write_text
from vla_rl.progress._vlm.queries import Answer, Query


def folder() -> Path:
    """Return the folder that holds all answers."""
    return cache_dir() / "vlm"


def entry_path(identity: list[Any], query: Query) -> Path:
    """Return the file for the answer that the VLM of this `identity` gives to a query."""
    prompt = [_part_key(part) for part in query.prompt]
    decoding = replace(query.decoding, temperature=float(query.decoding.temperature))
    seed = int(query.seed) if decoding.temperature else 0  # it matters only when sampling
    key = _digest([identity, prompt, asdict(decoding), seed])
    return folder() / key[:2] / f"{key}.json"


def load(path: Path) -> Answer | None:
    """Return the stored answer, or None if it is absent or damaged."""
    try:
        entry = json.loads(path.read_bytes())
        if entry["sha256"] != _digest(entry["answer"]):
            return None
        return Answer(**entry["answer"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def store(path: Path, answer: Answer) -> None:
    """Write an answer with its checksum."""
    fields = asdict(answer)
    write_text(path, json.dumps({"answer": fields, "sha256": _digest(fields)}))


def _part_key(part: str | np.ndarray) -> object:
    if isinstance(part, str):
        return part
    return [part.shape, hashlib.sha256(part.tobytes()).hexdigest()]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
