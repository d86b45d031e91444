"""The model card of a policy's checkpoint."""

from pathlib import Path
from typing import Any

from vla_rl._adapters.actor import actor_traits
from vla_rl._nn.model_card import write_card
from vla_rl.policies import Edited, Pretrained
from vla_rl.protocols import Actor


def write_policy_card(folder: Path, policy: Actor, header: dict[str, Any], exported: bool) -> None:
    """Write `folder`/README.md: what the policy reads and gives, where it was trained, and how to load it."""
    traits = actor_traits(policy)
    spec = policy.action_spec
    facts = {
        "Policy": header.get("class", header["policy"]),
        "Partly trained": header.get("partial"),
        "Cameras": ", ".join(policy.cameras),
        "Frame size": traits.image_size,
        "Framing": traits.framing.describe() if traits.framing else None,
        "Actions": f"{spec.size} numbers, {spec.space}, {spec.rate_hz:g} Hz",
        "Actions in a chunk": traits.horizon,
        "Tasks": traits.trained_on.get("tasks"),
        "Shifted objects": traits.trained_on.get("shift"),
        "Perturbations": traits.trained_on.get("perturb"),
    }
    words = ["vla-rl eval policy=OWNER/NAME"]
    summary = "A robot policy, saved by vla-rl."
    base_model = None
    if "class" in header:
        words.append(f"policy._target_={header['class']}")
        summary += " The code of its class is not in this folder: install it first."
    if isinstance(policy, Edited):
        summary += " A small editor, trained by off-policy RL, adds a bounded offset to each chunk of a frozen policy."
        policy = policy.base
    if isinstance(policy, Pretrained):
        source = policy.source
        base_model = source.name if source.on_hub else None
        facts["Trained from"] = base_model or Path(source.name).name
        summary += " The licence of the model that it was trained from applies."
        if not exported:
            summary += " It holds only the weights that training changed, and reads the others from that model."
        if not exported and not source.on_hub:
            words.append("policy.base=FOLDER_OR_HUB_ID")
    write_card(folder, "Robot policy", summary, facts, " ".join(words), base_model)
