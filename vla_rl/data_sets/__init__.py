"""Whole data sets: `inspect_data` shows what one holds, and `export_data` writes it out as LeRobot v3.0."""

from vla_rl.data_sets._export import export_data
from vla_rl.data_sets._inspect import inspect_data

__all__ = ["export_data", "inspect_data"]
