"""Run OpenVLA's, openpi's and lerobot's own LIBERO loops on both simulators, and compare states, outcomes and time.

    python tests/peer_loops.py OPENVLA OPENPI LEROBOT    # checkouts of their repositories

Their files are not changed. What they import besides LIBERO is replaced, the policy by one that replays the expert.
"""

import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

SUITE = "libero_object"
EPISODES = 2  # of its first task


def replace_modules(*names):
    for name in names:
        sys.modules[name] = MagicMock(name=name)


def openvla(root, next_actions):
    replace_modules("draccus", "wandb", "tensorflow", "imageio")
    replace_modules("experiments.robot.openvla_utils", "experiments.robot.robot_utils")
    sys.modules["draccus"].wrap = lambda: lambda function: function
    helpers = sys.modules["experiments.robot.robot_utils"]
    helpers.DATE = helpers.DATE_TIME = "now"
    helpers.get_image_resize_size = lambda config: 224
    helpers.get_action = lambda *args, **keys: next_actions(1)[0]
    helpers.normalize_gripper_action = helpers.invert_gripper_action = lambda action, **keys: action
    helpers.get_model.return_value.norm_stats = [SUITE]
    sys.path.insert(0, str(root))
    script = runpy.run_path(str(root / "experiments/robot/libero/run_libero_eval.py"), run_name="peer")
    config = script["GenerateConfig"](pretrained_checkpoint="none", task_suite_name=SUITE, num_trials_per_task=EPISODES)
    return lambda: script["eval_libero"](config)


def openpi(root, next_actions):
    replace_modules("tyro", "imageio", "openpi_client")
    client = sys.modules["openpi_client"].websocket_client_policy.WebsocketClientPolicy.return_value
    client.infer = lambda element: {"actions": next_actions(5)}
    script = runpy.run_path(str(root / "examples/libero/main.py"), run_name="peer")
    return lambda: script["eval_libero"](script["Args"](task_suite_name=SUITE, num_trials_per_task=EPISODES))


def lerobot(root, next_actions):
    replace_modules("lerobot", "lerobot.lerobot_types", "lerobot.envs", "lerobot.envs.utils")
    sys.modules["lerobot.envs.utils"].parse_camera_names = lambda names: names.split(",")
    module = runpy.run_path(str(root / "src/lerobot/envs/libero.py"), run_name="lerobot.envs.libero")

    def run():
        env = module["LiberoEnv"](module["_get_suite"](SUITE), 0, SUITE, obs_type="pixels_agent_pos")
        for episode in range(EPISODES):
            env.reset(seed=1000 + episode)
            for _ in range(280):
                if env.step(next_actions(1)[0])[2]:
                    break

    return run


PEERS = {"openvla": openvla, "openpi": openpi, "lerobot": lerobot}


def child(peer, root, engine):
    """In the working directory, read actions.npy and write ENGINE.npz."""
    if engine == "official":
        from vla_rl.sim._official.libero import import_libero
        from vla_rl.sim._scenes.assets import ensure_assets

        import_libero(ensure_assets(), opengl=True)
    from libero.libero import benchmark
    from libero.libero.envs import OffScreenRenderEnv

    suite = benchmark.get_benchmark_dict()[SUITE]()
    suite.n_tasks = 1
    benchmark.get_benchmark_dict = lambda: {SUITE: lambda: suite}
    planned = np.load("actions.npy")
    episodes = []
    step, set_init_state = OffScreenRenderEnv.step, OffScreenRenderEnv.set_init_state

    def begin(env, state):
        episodes.append(SimpleNamespace(asked=0, states=[], success=False))
        return set_init_state(env, state)

    def record(env, action):
        result = step(env, action)
        episodes[-1].states.append(env.get_sim_state()[1:][: len(env.sim.data.qpos)])
        episodes[-1].success |= bool(result[2])
        return result

    def next_actions(count):
        episodes[-1].asked += count
        return planned[len(episodes) - 1, episodes[-1].asked - count : episodes[-1].asked]

    OffScreenRenderEnv.step, OffScreenRenderEnv.set_init_state = record, begin
    run = PEERS[peer](Path(root), next_actions)
    began = time.process_time()
    run()
    states = {f"states{number}": episode.states for number, episode in enumerate(episodes)}
    np.savez(engine, seconds=time.process_time() - began, successes=[each.success for each in episodes], **states)


def expert_actions():
    from vla_rl.rollout import collect
    from vla_rl.sim.env import LiberoEnv
    from vla_rl.sim.expert import ScriptedExpert
    from vla_rl.types import EpisodeSpec

    specs = [EpisodeSpec(0, 0, start=start, draw=start) for start in range(EPISODES)]
    played = collect(LiberoEnv(EPISODES, [f"{SUITE}/0"], cameras=()), ScriptedExpert(), specs, greedy=True)
    return np.array([np.pad(each.executed, [(0, 600 - len(each.executed)), (0, 0)], "edge") for each in played])


def main(*roots):
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/actions.npy", expert_actions())
        for peer, root in zip(PEERS, roots, strict=True):
            for engine, launcher in (("ours", ["-m", "vla_rl.sim.libero"]), ("official", [])):
                words = [Path(__file__).resolve(), "--child", peer, Path(root).resolve(), engine]
                subprocess.run([sys.executable, *launcher, *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
            ours, official = (np.load(f"{folder}/{engine}.npz") for engine in ("ours", "official"))
            gaps = [np.abs(ours[f"states{n}"] - official[f"states{n}"]) for n in range(EPISODES)]
            print(
                f"{peer}: successes {ours['successes']} and {official['successes']}, in {sum(map(len, gaps))} steps; "
                f"qpos within {max(gap[:10].max() for gap in gaps):.1e} at first, and "
                f"{max(gap[-1].max() for gap in gaps):.1e} at the end; {official['seconds']:.1f} s over "
                f"{ours['seconds']:.1f} s of CPU time is {official['seconds'] / ours['seconds']:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1] == "--child" else main(*sys.argv[1:])
