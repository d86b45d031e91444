"""Make openvla_reference.npz: what the authors' own code gives on the checkpoints of openvla_tiny.py, on a CPU.

    python tests/policies/make_openvla_reference.py CLONES OBSERVATION.npz OUT.npz

It imports nothing of vla-rl's, and needs an environment of its own, with torch, torchvision and

    pip install transformers==4.40.1 timm==0.9.10 peft==0.11.1 accelerate==0.30.1 tensorflow-cpu

CLONES is a folder with these GitHub repositories, whose code is run:

    openvla/openvla c8f03f4          moojink/openvla-oft 213c5ff      moojink/transformers-openvla-oft
    PRIME-RL/SimpleVLA-RL 7c51662    RLinf/RLinf a3816b5

OBSERVATION.npz is the test data's openvla/sample_libero_spatial_observation.npz. The largest difference from the stored
reference is printed for each array.
"""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import numpy as np
import openvla_tiny as tiny
import torch

KEY = "libero_object_no_noops"
PROMPT = "In: What action should the robot take to {}?\nOut:"
ACTION_TOKENS = slice(31744, 32000)
WORD_START = 29871
# Packages are entered without their __init__, which would import each project's whole training stack.
PACKAGES = {
    "prismatic": "openvla-oft/prismatic",
    "prismatic.models": "openvla-oft/prismatic/models",
    "prismatic.training": "openvla-oft/prismatic/training",
    "prismatic.vla": "openvla-oft/prismatic/vla",
    "experiments": "openvla-oft/experiments",
    "first_openvla": "openvla/prismatic/extern/hf",
    "simplevla_rl": "SimpleVLA-RL/verl/utils/vla_utils/openvla_oft",
    "rlinf_oft": "RLinf/rlinf/models/embodiment/openvla_oft/rlinf",
    "rlinf_prismatic": "RLinf/rlinf/models/embodiment/prismatic",
}
UNUSED = [  # imported by those files, and used by no path that decides an action
    "json_numpy",
    "diffusers.schedulers.scheduling_ddim",
    "prismatic.vla.datasets.rlds.utils.data_utils",
    "rlinf.models.embodiment.base_policy",
    "rlinf.models.embodiment.modules.value_head",
    "rlinf.utils.utils",
]


def enter(clones, fork):
    """Make the projects importable. The chunked variants need OFT's fork of transformers, for its attention."""
    os.environ["ROBOT_PLATFORM"] = "LIBERO"  # SimpleVLA-RL takes its chunk's shape from this
    if fork:
        sys.path.insert(0, str(clones / "transformers-openvla-oft/src"))
    for name, folder in PACKAGES.items():
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(clones / folder)]
    for name in UNUSED:
        sys.modules[name] = mock.MagicMock()
    import timm
    from prismatic.vla.constants import NormalizationType

    sys.modules["prismatic.vla.datasets.rlds.utils.data_utils"].NormalizationType = NormalizationType
    sys.modules["rlinf.models.embodiment.base_policy"].BasePolicy = type("BasePolicy", (), {})
    create_model = timm.create_model

    def create_tiny_model(name, **arguments):
        return create_model(name, embed_dim=32 if "dinov2" in name else 48, depth=3, patch_size=32, **arguments)

    timm.create_model = create_tiny_model


def observations(path):
    """Yield each row's agent view and wrist view, as the authors' harnesses turn them, its state and instruction."""
    images, states, instructions = tiny.scenes()
    for row, instruction in enumerate(instructions):
        views = [images[camera][row, :, ::-1].copy() for camera in ("agentview", "wrist")]
        yield views, states[row], instruction
    real = np.load(path)
    yield [real["full_image"], real["wrist_image"]], real["state"], str(real["task_description"])


def load(model_class, folder, **arguments):
    config = model_class.config_class.from_pretrained(folder)
    config.norm_stats = json.loads((folder / "dataset_statistics.json").read_text())
    config.unnorm_key = KEY  # RLinf's
    config.use_proprio = False  # SimpleVLA-RL's
    model, report = model_class.from_pretrained(
        folder, config=config, attn_implementation="sdpa", output_loading_info=True, **arguments
    )
    assert not any(report.values()), report
    return model.eval()


def processor(module, folder, kind="PrismaticProcessor"):
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>", pad_token="<PAD>", padding_side="left"
    )
    with mock.patch.object(getattr(module, kind), "image_processor_class", "ImageProcessingMixin"):
        return getattr(module, kind)(module.PrismaticImageProcessor.from_pretrained(folder), tokenizer)


def record_logits(model):
    """Return a list that gets the logits [T, vocabulary] of each pass."""
    passes = []
    model.language_model.register_forward_hook(lambda _, args, output: passes.append(output.logits[0].clone()))
    return passes


def cropped(views):
    from experiments.robot.openvla_utils import prepare_images_for_vla

    return prepare_images_for_vla(views, types.SimpleNamespace(center_crop=True))


def run_openvla(folder, rows):
    model = load(importlib.import_module("first_openvla.modeling_prismatic").OpenVLAForActionPrediction, folder)
    process = processor(importlib.import_module("first_openvla.processing_prismatic"), folder)
    passes = record_logits(model)
    for views, _, instruction in rows:
        inputs = process(PROMPT.format(instruction.lower()), cropped(views)[0])
        action = model.predict_action(inputs["input_ids"], KEY, pixel_values=inputs["pixel_values"], do_sample=False)
        yield action[None], torch.stack([logits[-1] for logits in passes[-7:]])


def run_oft(folder, rows):
    from experiments.robot.openvla_utils import load_component_state_dict, normalize_proprio
    from prismatic.extern.hf import modeling_prismatic, processing_prismatic
    from prismatic.models.action_heads import L1RegressionActionHead
    from prismatic.models.projectors import ProprioProjector

    model = load(modeling_prismatic.OpenVLAForActionPrediction, folder)
    model.vision_backbone.set_num_images_in_input(2)
    process = processor(processing_prismatic, folder)
    parts = {
        "action_head": L1RegressionActionHead(tiny.WIDTH, tiny.WIDTH, 7),
        "proprio_projector": ProprioProjector(tiny.WIDTH, 8),
    }
    for name, part in parts.items():
        part.load_state_dict(load_component_state_dict(str(folder / f"{name}--100_checkpoint.pt")))
    for views, state, instruction in rows:
        inputs, wrist = (process(PROMPT.format(instruction.lower()), image) for image in cropped(views))
        inputs["pixel_values"] = torch.cat([inputs["pixel_values"], wrist["pixel_values"]], 1)
        proprio = normalize_proprio(state, model.norm_stats[KEY]["proprio"])
        yield model.predict_action(**inputs, unnorm_key=KEY, proprio=proprio, **parts)[0], None


def run_simplevla_rl(folder, rows):
    model = load(importlib.import_module("simplevla_rl.modeling_prismatic").OpenVLAForActionPrediction, folder)
    process = processor(importlib.import_module("simplevla_rl.processing_prismatic"), folder)
    passes = record_logits(model)
    for views, _, instruction in rows:
        inputs = process(PROMPT.format(instruction.lower()), cropped(views)[0])
        ids = torch.cat([inputs["input_ids"], torch.tensor([[WORD_START]])], 1)  # as its rollout worker does
        actions, _ = model.generate_action_verl(
            ids,
            KEY,
            pixel_values=inputs["pixel_values"],
            attention_mask=torch.ones_like(ids),
            padding_idx=process.tokenizer.pad_token_id,
            do_sample=False,
            temperature=1,
        )
        yield actions[0], passes[-1][-58:-2]


def run_rlinf(folder, rows):
    model_class = importlib.import_module("rlinf_oft.openvla_oft_action_model").OpenVLAOFTForRLActionPrediction
    model = load(model_class, folder, action_dim=7, num_action_chunks=8, add_value_head=False, max_prompt_length=128)
    module = importlib.import_module("rlinf_prismatic.processing_prismatic")
    model.input_processor = processor(module, folder, "MultiInputPrismaticProcessor")
    if (folder / "lora_adapter").exists():
        from peft import PeftModel

        PeftModel.from_pretrained(model, folder / "lora_adapter")  # adapts the layers in place, unmerged
    passes = record_logits(model)
    sys.modules["rlinf.utils.utils"].compute_logprobs_from_logits.return_value = torch.zeros(1, 56)
    for views, state, instruction in rows:
        batch = {
            "main_images": torch.from_numpy(views[0][None]),
            "states": torch.from_numpy(state[None]),
            "task_descriptions": [instruction],
        }
        actions, _ = model.predict_action_batch(env_obs=batch, do_sample=False)
        yield actions[0].numpy(), passes[-1][-57:-1]


RUNNERS = {
    "openvla": run_openvla,
    "oft": run_oft,
    "simplevla_rl": run_simplevla_rl,
    "rlinf": run_rlinf,
    "adapter": run_rlinf,
}


@torch.no_grad()
def reference(clones, observation, names):
    """Return the arrays of these variants, which must all need the same transformers."""
    enter(clones, fork="openvla" not in names)
    from experiments.robot.robot_utils import invert_gripper_action, normalize_gripper_action

    rows = list(observations(observation))
    arrays = {"pixels": np.array([np.array(cropped(views)[0])[::13, ::13] for views, _, _ in rows[:2]])}
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            folder = tiny.write(scratch, "rlinf" if name == "adapter" else name, adapter=name == "adapter")
            actions, logits = zip(*RUNNERS[name](folder, rows), strict=True)
        arrays[name] = invert_gripper_action(normalize_gripper_action(np.array(actions))).astype(np.float32)
        if name != "oft":
            best = torch.stack(logits)[..., ACTION_TOKENS].log_softmax(-1).amax(-1)
            arrays[f"{name}_best"] = best.view(len(rows), -1, 7).numpy()
    return arrays


def main(clones, observation, out):
    arrays = {}
    for names in (["openvla"], ["oft", "simplevla_rl", "rlinf", "adapter"]):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            arrays.update(process.apply(reference, (Path(clones).absolute(), observation, names)))
    for name, stored in np.load(Path(__file__).with_name("openvla_reference.npz")).items():
        print(f"{name}: {np.abs(arrays[name].astype(float) - stored).max():.1e}")
    np.savez_compressed(out, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
