"""Serve an actor over openpi's websocket protocol. docs/serving.md is its manual."""

from vla_rl.serve._serve import serve

__all__ = ["serve"]
