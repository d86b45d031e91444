"""Write this folder's files with each format's own library, and beside them what that library reads from them.

The libraries are too heavy for the test environment, so the files are committed. To make them again:

    python write.py rlds         # tensorflow-cpu 2.22.1, tensorflow-datasets 4.9.10, pillow
    python write.py robomimic    # robomimic 0.3.0, torchvision, robosuite 1.4.0, mujoco 3.3.2, with MUJOCO_GL=egl
    python write.py mcap         # mcap 1.6.0, mcap-ros2-support 0.6.0
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

HERE = Path(__file__).parent
rng = np.random.default_rng(0)


def picture():
    """A smooth 16x24 frame that is different in each colour, and under any flip."""
    rows, columns = np.mgrid[:16, :24]
    slopes = rng.uniform(1, 5, (2, 3))
    return (rows[..., None] * slopes[0] + columns[..., None] * slopes[1] + rng.uniform(0, 60, 3)).astype(np.uint8)


def write_rlds():
    import tensorflow_datasets as tfds

    kinds = tfds.features
    observation = {
        "image": kinds.Image(shape=(16, 24, 3), encoding_format="jpeg"),
        "wrist_image": kinds.Image(shape=(None, None, 3), encoding_format="png"),
        "side": kinds.Tensor(shape=(16, 24, 3), dtype=np.uint8),
        "packed": kinds.Tensor(shape=(16, 24, 3), dtype=np.uint8, encoding=kinds.Encoding.ZLIB),
        "depth": kinds.Image(shape=(16, 24, 1), dtype=np.uint16),
        "state": kinds.Tensor(shape=(8,), dtype=np.float32),
        "joints": kinds.Tensor(shape=(7,), dtype=np.float64),
        "pose": kinds.Tensor(shape=(4, 4), dtype=np.float64, encoding=kinds.Encoding.BYTES),
        "ticks": kinds.Scalar(np.int32),
        "contacts": kinds.Sequence(kinds.Scalar(np.float32)),
    }
    step = {
        "observation": observation,
        "action": kinds.Tensor(shape=(7,), dtype=np.float32),
        "reward": kinds.Scalar(np.float32),
        "is_last": kinds.Scalar(np.bool_),
        "language_instruction": kinds.Text(),
    }
    features = {"steps": kinds.Dataset(step), "episode_metadata": {"success": np.bool_, "file_path": kinds.Text()}}

    def episode(number):
        length = 2 + number % 3
        steps = [
            {
                "observation": {
                    **{camera: picture() for camera in ("image", "wrist_image", "side", "packed")},
                    "depth": np.full((16, 24, 1), 900, np.uint16),
                    "state": rng.normal(size=8).astype(np.float32),
                    "joints": rng.normal(size=7),
                    "pose": rng.normal(size=(4, 4)),
                    "ticks": -t,
                    "contacts": [1.0] * t,
                },
                "action": np.append(rng.uniform(-1, 1, 6), (-1) ** t).astype(np.float32),
                "reward": float(t == length - 1),  # as converters write it, whatever happened
                "is_last": t == length - 1,
                "language_instruction": "open the drawer" if t < 2 else "put the café cup in it",
            }
            for t in range(length)
        ]
        return number, {"steps": steps, "episode_metadata": {"success": number != 1, "file_path": f"{number}.npy"}}

    class TinyArm(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features), disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(range(4)), "val": self._generate_examples(range(4, 6))}

        def _generate_examples(self, numbers):
            return map(episode, numbers)

    shutil.rmtree(HERE / "tiny_arm", ignore_errors=True)
    config = tfds.download.DownloadConfig(num_shards=2, try_download_gcs=False)
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    with tempfile.TemporaryDirectory() as folder:
        TinyArm(data_dir=folder).download_and_prepare(download_config=config)
        shutil.copytree(Path(folder, "tiny_arm"), HERE / "tiny_arm")

    read = {}
    builder = tfds.builder_from_directory(HERE / "tiny_arm/1.0.0")
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    for split in ("train", "val"):
        for number, stored in enumerate(tfds.as_numpy(builder.as_dataset(split=split, read_config=in_order))):
            steps = list(stored["steps"])
            read[f"{split}/{number}/success"] = stored["episode_metadata"]["success"]
            for key in step.keys() - {"observation"}:
                read[f"{split}/{number}/{key}"] = np.array([each[key] for each in steps])
            for key in observation.keys() - {"contacts", "depth"}:
                read[f"{split}/{number}/observation/{key}"] = np.array([each["observation"][key] for each in steps])
    np.savez_compressed(HERE / "tiny_arm.npz", **read)


def write_robomimic():
    # It imports these two for an exception's name and to list GPUs.
    sys.modules["mujoco_py"] = SimpleNamespace()
    sys.modules["egl_probe"] = SimpleNamespace(get_available_devices=list)
    import h5py
    import robosuite
    from robomimic.envs.env_robosuite import EnvRobosuite
    from robomimic.scripts.dataset_states_to_obs import dataset_states_to_obs
    from robomimic.utils import obs_utils
    from robomimic.utils.dataset import SequenceDataset
    from robomimic.utils.file_utils import create_hdf5_filter_key

    np.random.seed(0)
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": [], "rgb": []}})
    controller = robosuite.load_controller_config(default_controller="OSC_POSE")
    env = EnvRobosuite("Lift", robots="Panda", controller_configs=controller, control_freq=20)
    cameras = ["agentview", "robot0_eye_in_hand"]
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(Path(folder, "demo.hdf5"), "w") as file:
            file.create_group("data").attrs["env_args"] = json.dumps(env.serialize())
            for number, lifted in enumerate((True, False)):
                env.reset()
                actions = rng.uniform(-1, 1, (4, 7))
                states = []
                for action in actions:
                    states.append(env.get_state()["states"])
                    env.step(action)
                states[-1][12] += 0.3 * lifted  # the cube's height, after the time and the arm's 9 joints
                demo = file.create_group(f"data/demo_{number}")
                demo["states"] = states
                demo["actions"] = actions
                demo.attrs["model_file"] = env.get_state()["model"]
        flags = dict.fromkeys(("shaped", "copy_rewards", "copy_dones", "exclude_next_obs", "depth"), False)
        sizes = {"camera_names": cameras, "camera_height": 16, "camera_width": 24, "compress": True}
        source = str(Path(folder, "demo.hdf5"))
        dataset_states_to_obs(
            argparse.Namespace(dataset=source, output_name="image.hdf5", n=None, done_mode=0, **flags, **sizes)
        )
        create_hdf5_filter_key(str(Path(folder, "image.hdf5")), ["demo_1"], "valid")
        # A copy without the scenes, which are large and name this computer's folders.
        with h5py.File(Path(folder, "image.hdf5"), "a") as made, h5py.File(HERE / "lift.hdf5", "w") as kept:
            for demo in made["data"].values():
                del demo.attrs["model_file"]
            for group in made:
                made.copy(group, kept)

    keys = [
        "robot0_eef_pos",
        "robot0_eef_quat",
        "robot0_gripper_qpos",
        "object",
        *(f"{each}_image" for each in cameras),
    ]
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": keys[:4], "rgb": keys[4:]}})
    rows = list(
        SequenceDataset(str(HERE / "lift.hdf5"), keys, ["actions", "rewards"], load_next_obs=False)[i] for i in range(8)
    )
    read = {key: np.concatenate([row[key] for row in rows]) for key in ("actions", "rewards")}
    read |= {f"obs/{key}": np.concatenate([row["obs"][key] for row in rows]) for key in keys}
    np.savez_compressed(HERE / "lift.npz", **read)


def write_mcap():
    from mcap_ros2.reader import read_ros2_messages
    from mcap_ros2.writer import Writer

    rule = "\n" + "=" * 80 + "\nMSG: "
    header = f"{rule}std_msgs/Header\nbuiltin_interfaces/Time stamp\nstring frame_id"
    header += f"{rule}builtin_interfaces/Time\nint32 sec\nuint32 nanosec"
    joints = "std_msgs/Header header\nstring[] name\nfloat64[] position\nfloat64[] velocity\nfloat64[] effort"
    image = "std_msgs/Header header\nuint32 height\nuint32 width\nstring encoding\nuint8 is_bigendian\nuint32 step"
    with (HERE / "wave.mcap").open("wb") as file, Writer(file) as writer:
        joint_state = writer.register_msgdef("sensor_msgs/msg/JointState", joints + header)
        raw_image = writer.register_msgdef("sensor_msgs/msg/Image", f"{image}\nuint8[] data{header}")
        for step in range(5):
            time = 10**18 + step * 10**8
            state = {"name": ["a", "b"], "position": rng.uniform(0, 0.1, 2).tolist()}
            frame = {"height": 16, "width": 24, "encoding": "rgb8", "step": 72, "data": picture().tobytes()}
            writer.write_message("/joint_states", joint_state, state, time)
            writer.write_message("/front/image_raw", raw_image, frame, time)

    def read(topic):
        return [each.ros_msg for each in read_ros2_messages(HERE / "wave.mcap", [topic])]

    frames = [np.frombuffer(message.data, np.uint8).reshape(16, 24, 3) for message in read("/front/image_raw")]
    np.savez_compressed(HERE / "wave.npz", frames=frames, angles=[each.position for each in read("/joint_states")])


if __name__ == "__main__":
    {"rlds": write_rlds, "robomimic": write_robomimic, "mcap": write_mcap}[sys.argv[1]]()
