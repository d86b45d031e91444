"""Choose the EGL device that belongs to this process's GPU.

EGL numbers devices apart from CUDA, and CUDA_VISIBLE_DEVICES does not hide them, so a CUDA index is no EGL index.
"""

import ctypes
import os
from collections.abc import Sequence

from vla_rl._support.errors import UserError

REMEDY = "Install your GPU's EGL driver, or software OpenGL: apt install libegl1 libgl1 libgl1-mesa-dri libopengl0"
_EGL_CUDA_DEVICE_NV = 0x323A


def choose(cuda_indices: Sequence[int | None], wanted: int) -> int:
    """Return the EGL device of CUDA device `wanted`, or else the first GPU's, or else 0.

    `cuda_indices` has each EGL device's index among the visible CUDA devices, or None.
    """
    if wanted in cuda_indices:
        return cuda_indices.index(wanted)
    return next((device for device, index in enumerate(cuda_indices) if index is not None), 0)


def select_device() -> int:
    """Return MUJOCO_EGL_DEVICE_ID if it is set, or else the EGL device of the visible GPU numbered LOCAL_RANK."""
    os.environ.setdefault("PYOPENGL_PLATFORM", "egl")
    try:
        from mujoco.egl import egl_ext

        devices = egl_ext.eglQueryDevicesEXT()
    except Exception as error:  # PyOpenGL reports a missing library by ImportError, AttributeError or its own errors
        raise UserError(f"OpenGL through EGL is not available ({error}). {REMEDY}") from None
    if not devices:
        raise UserError(f"EGL finds no device. {REMEDY}")
    named = os.environ.get("MUJOCO_EGL_DEVICE_ID")
    if named:
        if not named.isdigit() or int(named) >= len(devices):
            raise UserError(f"MUJOCO_EGL_DEVICE_ID={named}, but EGL has devices 0 to {len(devices) - 1}. Unset it.")
        return int(named)
    signature = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
    query = signature(egl_ext.eglGetProcAddress("eglQueryDeviceAttribEXT"))

    def cuda_index(device: ctypes.c_void_p) -> int | None:
        index = ctypes.c_ssize_t(-1)
        answered = query(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(index))
        return index.value if answered and index.value >= 0 else None

    indices = [cuda_index(device) for device in devices]
    egl_ext.eglGetError()  # clears the error that a device without CUDA leaves
    return choose(indices, int(os.environ.get("LOCAL_RANK", 0)))
