"""The command: the policy in the caller's thread, and the network in another."""

import ipaddress
from contextlib import closing, suppress

from vla_rl._adapters.actor import actor_traits
from vla_rl._settings.fields import checked
from vla_rl._settings.serve import ServeSettings
from vla_rl._support.console import say
from vla_rl._support.errors import UserError, read_key
from vla_rl._support.signals import sigterm_as_ctrl_c
from vla_rl._wire.openpi import NetworkThread
from vla_rl.protocols import Actor
from vla_rl.serve._batching import Batcher
from vla_rl.serve._server import Address, Server


@checked(ServeSettings)
def serve(
    policy: Actor,
    *,
    host: str = ServeSettings.host,
    port: int = ServeSettings.port,
    greedy: bool = ServeSettings.greedy,
    batch_size: int = ServeSettings.batch_size,
    max_clients: int = ServeSettings.max_clients,
    api_key_env: str | None = ServeSettings.api_key_env,
) -> None:
    """Answer requests until Ctrl-C or SIGTERM. The policy runs in the caller's thread, and the network in another."""
    if actor_traits(policy).needs_simulator:
        raise UserError("This policy reads the simulator's state, which no client sends. Serve a checkpoint.")
    key = read_key(api_key_env, "api_key_env")
    batcher = Batcher(policy, batch_size)
    server = Server(policy, batcher, greedy, max_clients, key)
    with closing(NetworkThread()) as network:
        addresses = network.run(server.listen(host, port))
        with suppress(KeyboardInterrupt), sigterm_as_ctrl_c():
            try:
                _announce(addresses, has_key=bool(key))
                batcher.run()
            finally:
                network.run(server.close())
    say("Stopped.")


def _announce(addresses: list[Address], has_key: bool) -> None:
    is_local = all(ipaddress.ip_address(address.host).is_loopback for address in addresses)
    if not (has_key or is_local):
        say("Warning: anyone who can reach this port can use the policy. To ask for a key: api_key_env=.")
    for address in addresses:
        host = f"[{address.host}]" if ":" in address.host else address.host
        say(f"Listening on ws://{host}:{address.port}")
