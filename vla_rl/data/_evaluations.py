"""The outcomes that `lerobot-eval` writes beside its videos, whose names do not give them."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from vla_rl._support.errors import UserError
from vla_rl._support.files import read_json
from vla_rl.data._labels import Label

_RESULTS = "eval_info.json"
_VIDEO = re.compile("eval_episode_[0-9]+")
_REMEDY = "Mend it, or move it away."


def evaluation_labels(videos: list[Path]) -> list[Label]:
    """Return a label for each video that is OUT/videos/[TASK/]eval_episode_N.mp4, from OUT/eval_info.json."""
    outcomes: dict[Path, dict[tuple[str, ...], bool]] = {}  # by the file of results
    labels = []
    for video in videos:
        files = (folder / _RESULTS for folder in video.parents[1:3] if _VIDEO.fullmatch(video.stem))
        results = next((path for path in files if path.is_file()), None)
        if results is None:
            continue
        if results not in outcomes:
            outcomes[results] = _read_outcomes(results)
        success = outcomes[results].get(video.parts[-2:])
        labels.append(Label(video.name, "", success, video.parent, str(results)))
    return labels


def _read_outcomes(path: Path) -> dict[tuple[str, ...], bool]:
    """Return the outcomes by each video's folder and name, since the run may have been moved."""
    results = read_json(path, _REMEDY)
    try:
        tasks: list[dict[str, Any]] = [task["metrics"] for task in results.get("per_task", ())]
        if "per_episode" in results:  # from before it took several tasks
            successes = [episode["success"] for episode in results["per_episode"]]
            tasks.append({"successes": successes, "video_paths": results.get("video_paths", ())})
        return {
            PurePosixPath(video.replace("\\", "/")).parts[-2:]: success
            for task in tasks
            for video, success in zip(task["video_paths"], task["successes"], strict=False)  # the first are filmed
            if isinstance(success, bool)
        }
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not as lerobot-eval writes it ({type(error).__name__}: {error}). {_REMEDY}"
        ) from None
