"""LIBERO on MuJoCo Warp. Everything of a control step runs on the device, in float32, with a thread for each world."""

import warp as wp

wp.config.log_level = max(wp.config.log_level, wp.LOG_WARNING)  # or each of a hundred kernels would announce itself
