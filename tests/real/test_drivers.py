"""What differs among ROS 2 drivers: who publishes the pose, how the gripper is reached, and whose clock stamps."""

import time

import pytest

from vla_rl import UserError
from vla_rl.cli import main
from vla_rl.real._profile_checks import make_profile, merged

SET_BOOL = {"type": "std_srvs/srv/SetBool", "open": {"data": False}, "close": {"data": True}}
TRIGGER = {"type": "std_srvs/srv/Trigger", "open": {}, "close": {}}


def prefix_of(values):
    return values["namespace"].removesuffix("/guard")


def refusal(rig, capsys):
    rig.wait(lambda: rig.last("status"))
    assert main(["deploy", f"robot={rig.file}", "policy=operator", "instruction=go", f"out={rig.out}"]) == 2
    assert not rig.logged("command")
    return capsys.readouterr().err


def compare_tools(values, parameter="end_effector_frame"):
    nodes = [f"{prefix_of(values)}/{name}" for name in ("mock_arm", "broadcaster")]
    values["command"]["tool_parameters"] = dict.fromkeys(nodes, parameter)


def one_service(values):
    values["gripper"] = SET_BOOL | {"service": f"{prefix_of(values)}/grip"}


def two_services(values):
    values["gripper"] = TRIGGER | {"service": {name: f"{prefix_of(values)}/{name}" for name in ("open", "close")}}


def simulated_time(values):
    values["use_sim_time"] = True


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (None, "pose may be of another tool than"),
        (compare_tools, "broadcaster has 'flange' and"),
        (lambda values: compare_tools(values, "tool"), "has told no tool"),
    ],
)
def test_a_broadcaster_with_another_tool_is_refused_and_cannot_be_armed(new_rig, capsys, edit, named):
    rig = new_rig(edit=edit, tools=["hand_tcp", "flange"])
    rig.wait(lambda: named in ((rig.last("status") or {}).get("interlock") or ""))
    assert named in refusal(rig, capsys)
    rig.tell(arm=True)
    rig.wait(lambda: rig.logged("armed"))
    assert rig.last("armed") is False


def test_a_broadcaster_with_the_controllers_tool_is_taken(new_rig):
    rig = new_rig(edit=compare_tools, tools=["hand_tcp", "hand_tcp"])
    rig.deploy()
    rig.begin()
    rig.moves()


@pytest.mark.parametrize(("edit", "requests"), [(one_service, [False, True]), (two_services, ["open", "close"])])
def test_a_grippers_service_gets_each_change_and_a_failure_stops_the_arm(new_rig, edit, requests):
    rig = new_rig(edit=edit, gripper_services=True)
    rig.deploy()
    rig.begin()
    rig.hold("guide", "open")
    rig.wait(lambda: rig.last("grip") == requests[0])
    opened = rig.tell(gripper_aborts=True)
    assert rig.armed
    rig.hold("guide", "close")
    rig.wait(lambda: not rig.armed, 10)
    assert [request for _, request in rig.logged("grip", opened)] == requests[1:]
    assert "reported a failure" in rig.last("status")["reason"]


def test_a_grippers_service_with_no_server_is_named(new_rig, capsys):
    assert "/grip has no server" in refusal(new_rig(edit=one_service), capsys)


def test_under_simulated_time_commands_carry_its_stamps_and_a_pause_stops_the_arm(new_rig):
    rig = new_rig("twist", edit=simulated_time, pace=1)
    rig.deploy()
    rig.begin()
    rig.moves()
    assert rig.last("stamp") == pytest.approx(rig.last("clock"), abs=0.5) and rig.last("clock") < time.time() / 2
    rig.tell(pace=0)
    rig.wait(lambda: not rig.armed, 10)
    assert any(cause in rig.last("status")["reason"] for cause in ("stands still", "is stale"))
    rig.wait(lambda: rig.last("command") == [0, 0, 0], 10)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"pace": 1}, "use_sim_time must match"),
        ({"edit": simulated_time}, "/clock"),  # has no publisher, or that of an earlier test, which stands still
        ({"edit": simulated_time, "pace": 0.3}, "times real time"),
    ],
)
def test_a_clock_that_does_not_fit_the_profile_is_named(new_rig, capsys, settings, named):
    assert named in refusal(new_rig(**settings), capsys)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"gripper": {"service": "/grip"}}, "Give one of"),
        ({"gripper": {"action": None, "service": "/grip"}}, "package/srv/Name"),
        ({"gripper": TRIGGER | {"action": None, "service": {"open": "/open"}}}, "one name, or two"),
        ({"command": {"tool_parameters": {"/controller": "tool"}}}, "and one for the pose's"),
        ({"command": {"tool_parameters": {"/controller": "tool", "pose": "tool"}}}, "a full ROS name"),
        ({"use_sim_time": "yes"}, "use_sim_time"),
        ({"transport": "ros1", "domain": 0, "gripper": {"action": None, "service": "/grip"}}, "does not apply"),
    ],
)
def test_a_wrong_key_is_named(values, change, named):
    with pytest.raises(UserError, match=named):
        make_profile(merged(make_profile(values()).values, change))
