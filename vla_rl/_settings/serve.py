"""The settings of `vla-rl serve`, and of its client, `policy=ws://HOST:PORT`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from vla_rl._settings.fields import Settings, setting
from vla_rl._support.errors import UserError

MAX_ROWS = 256  # observations in one request


@dataclass(kw_only=True)
class ServeSettings(Settings):
    """Where `serve` listens, and how much it takes on."""

    host: Any = setting("127.0.0.1", "0.0.0.0: every address of this machine")
    port: int = setting(8000, "0: any free one", high=65535)
    # Left to `read_key`, which never quotes the value: it may be the key itself.
    api_key_env: Any = setting(None, "the name of an environment variable, which holds the key that clients must send")
    batch_size: int = setting(16, "the most observations in one pass of the policy", low=1, high=MAX_ROWS)
    max_clients: int = setting(64, "connections at a time", low=1, high=1000)
    greedy: bool = setting(True, "for clients that do not say; a steered policy always samples")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.host, str) and self.host):  # asyncio would take nothing to mean every address
            raise UserError("host must be an address of this machine, such as 127.0.0.1, or 0.0.0.0 for all of them.")


@dataclass(kw_only=True)
class RemoteSettings(Settings):
    """How `RemotePolicy` talks to its server."""

    section: ClassVar[str] = "policy."

    horizon: int | None = setting(None, "how many of a chunk's actions run; null: the server's", low=1, high=100_000)
    api_key_env: Any = setting(None, "the name of an environment variable, which holds the server's key")
    timeout: float = setting(120.0, "seconds to wait for a connection or an answer", low=0.01, high=86400)
    connections: int = setting(4, "requests that may be under way at once", low=1, high=64)
