"""Refuses, before anything is allocated, a batch that cannot fit. The figures are measured bytes, rounded up."""

from vla_rl._settings.envs import DEFAULT_MAX_CONTACTS
from vla_rl._support.errors import UserError
from vla_rl._support.memory import free_memory

_ROW = 20e3  # without its frames
_FRAME_COPIES = 3  # the row's own, this batch's, and the batch that the caller holds
_TASK = 15e6
_TASK_VISUALS = {"cpu": 5e6, "opengl": 800e6, "warp": 50e6}
_OFFICIAL_ROW = 1.2e9  # a process; twice as much with cameras


def check_memory(
    rows: int, tasks: int, cameras: int, size: int, engine: str, renderer: str = "cpu", max_contacts: int | None = None
) -> None:
    """Raise `UserError` unless so many rows, tasks and cameras fit in the memory that is free."""
    per_row = _FRAME_COPIES * cameras * size * size * 3 + _ROW
    per_task = _TASK
    free = free_memory()
    if engine == "warp":
        from vla_rl.sim._warp.engine import BYTES_A_CONTACT, device

        per_row += (max_contacts or DEFAULT_MAX_CONTACTS) * BYTES_A_CONTACT
        renderer = "warp"
        if not device().is_cpu:
            free = device().free_memory
    if engine == "official":
        per_row += 2 * _OFFICIAL_ROW if cameras else _OFFICIAL_ROW
    elif cameras:
        per_task += _TASK_VISUALS[renderer]

    needed = rows * per_row + tasks * per_task
    if needed > free:
        rows_that_fit = max(int((free - tasks * per_task) / per_row), 0)
        raise UserError(
            f"num_envs={rows} needs about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free. "
            f"Lower num_envs to {rows_that_fit} or fewer, or use fewer tasks or a smaller image_size."
        )
