"""`policy=ws://...`: an actor behind a server that speaks openpi's websocket protocol."""

from vla_rl.remote._policy import RemotePolicy

__all__ = ["RemotePolicy"]
