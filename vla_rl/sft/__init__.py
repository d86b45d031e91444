"""Clone demonstrations: into a new `mini`, into a VLM with a new head, or into a policy that exists."""

from vla_rl.sft._sft import sft

__all__ = ["sft"]
