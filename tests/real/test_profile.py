import ast
import subprocess
import sys
import zipfile

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from vla_rl import UserError
from vla_rl.cli import main
from vla_rl.real import load_profile
from vla_rl.real._profile_checks import make_profile

CAMERA = "cameras: {wrist: /wrist/image_raw}\n"
BOX = "limits: {workspace: {x: [0.3, 0.6], y: [-1, 1], z: [0, 1]}, step: 1e-2, speed: 0.1, turn: 0.1, turn_speed: 1}\n"
JOINT = "joints: [a]\nactions: {scale: [0.02]}\nlimits: {joints: {a: [-1, 1]}, step: 1e-2, speed: 0.5}\n"


@pytest.fixture
def load(tmp_path):
    def make(text, encoding="utf-8"):
        (tmp_path / "arm.yaml").write_bytes(text.encode(encoding))
        return load_profile(str(tmp_path / "arm.yaml"))

    return make


@pytest.mark.parametrize(("base", "rest"), [("franka", BOX), ("UR_Servo", BOX), ("ros2_control", JOINT)])
def test_a_drivers_profile_is_of_no_use_until_it_has_limits(load, base, rest):
    assert load(f"extends: {base}\n{CAMERA}{rest}").limits.step[0] == 0.01
    with pytest.raises(UserError, match="No arm moves without limits"):
        load(f"extends: {base}\n{CAMERA}{rest.partition('limits')[0]}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_alike(load, encoding):
    text = f"extends: franka\n{CAMERA}{BOX}"
    assert load(text.replace("\n", "\r\n"), encoding).digest == load(text).digest


def test_a_file_pasted_from_a_web_page_reads_alike(load):
    text = f"extends: franka\n{CAMERA}{BOX}"
    assert load(text.replace(" ", "\N{NO-BREAK SPACE}")).digest == load(text).digest


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("step: 1e-2", "step: 10", "in metres or radians"),
        ("step: 1e-2", "step: 0.01, step: 0.1", "step is given twice"),
        ("step: 1e-2", "step: .nan", "limits.step"),
        ("step: 1e-2", "stpe: 0.01", "limits.step"),
        ("[0.3, 0.6]", "[0.6, 0.3]", "lowest value first"),
        ("[0.3, 0.6]", "[0,3, 0,6]", "a list of 2 numbers"),
        ("/wrist/image_raw", "wrist", "a full ROS name"),
        ("franka", "arm.yaml", "extends itself"),
        ("franka", "franka\nformat: 2", "another release"),
        ("franka", "franka\nhome: [0, 0, 0, 1, 0, 0, 0]", "home lies outside"),
        ("franka", "franka\ntimeouts: {watchdog: 60}", "timeouts.watchdog"),
        ("franka", "!!python/name:os.getpid", "not valid YAML"),
    ],
)
def test_mistakes_are_named(load, old, new, named):
    with pytest.raises(UserError, match=named):
        load(f"extends: franka\n{CAMERA}{BOX}".replace(old, new))


scalars = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.dates())
anything = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(scalars, inner, max_size=2)
)


@given(st.data())
def test_any_value_in_any_place_is_taken_or_named(values, data):
    section = given = values(data.draw(st.sampled_from(["pose", "trajectory"])))
    key = data.draw(st.sampled_from(list(section)))
    while isinstance(section[key], dict) and data.draw(st.booleans()):
        section, key = section[key], data.draw(st.sampled_from(list(section[key])))
    section[key] = data.draw(anything)
    try:
        profile = make_profile(given)
    except UserError:
        return
    assert profile.digest == make_profile(eval(repr(profile.values))).digest  # as the packed guard reads it


def test_the_packed_guard_needs_nothing_of_ours_or_torch(values, tmp_path):
    (tmp_path / "arm.yaml").write_text(yaml.safe_dump(values()))
    assert main(["guard", f"robot={tmp_path / 'arm.yaml'}", f"out={tmp_path / 'guard'}"]) == 0
    with zipfile.ZipFile(app := tmp_path / "guard" / "guard.pyz") as packed:
        trees = [ast.parse(packed.read(name), feature_version=(3, 10)) for name in packed.namelist()]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"vla_rl", "numpy", "rclpy"}
    done = subprocess.run([sys.executable, app], capture_output=True, text=True)
    assert (done.returncode, done.stderr.split(".")[0]) == (2, "Error: rclpy is missing")
