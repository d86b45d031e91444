"""The fast engine's collisions and solver, against MuJoCo's own on the same states."""

from collections import Counter

import mujoco
import numpy as np
import pytest

from vla_rl import UserError
from vla_rl.sim._cpu import collisions, constraints

# Every kind of joint, geom and contact that the engine takes, in a heap. LIBERO's scenes have only some of them.
HEAP = """
<mujoco>
  <option cone="elliptic" impratio="20" tolerance="1e-15" iterations="500" ls_iterations="200"/>
  <asset><mesh name="wedge" vertex="0 0 0  .1 0 0  0 .1 0  0 0 .1  .08 .08 .02  .02 .07 .07"/></asset>
  <worldbody>
    <geom type="plane" size="1 1 .1"/>
    <geom type="box" size=".1 .1 .02" pos=".1 0 .02" margin=".002" solimp=".8 .9 .01 .3 3"/>
    <body pos="0 0 .2">
      <joint axis="0 1 0" range="-20 20" frictionloss=".05" armature=".01"/>
      <geom type="capsule" size=".02" fromto="0 0 0 .1 0 0" condim="1" priority="1"/>
      <body pos=".1 0 0">
        <joint type="slide" axis="1 0 0" range="-.02 .02" margin=".005" frictionloss=".5"/>
        <geom type="mesh" mesh="wedge" condim="4" friction=".6 .02 .001"/>
      </body>
    </body>
    <body><freejoint/><geom type="box" size=".05 .04 .03" solref=".001 1"/><geom type="box" size=".02 .02 .06"/></body>
    <body><freejoint/><geom type="mesh" mesh="wedge" solmix="3" solref=".01 .5"/></body>
    <body><freejoint/><geom type="cylinder" size=".04 .03" condim="6" margin=".003" gap=".001"/></body>
    <body><freejoint/><geom type="sphere" size=".04" contype="2" conaffinity="1" priority="2"/></body>
    <body><joint type="ball" pos="0 0 .2"/><geom type="ellipsoid" size=".03 .04 .05" pos="0 .1 .05"/></body>
  </worldbody>
  {extra}
</mujoco>"""


def scattered(model, rng):
    data = mujoco.MjData(model)
    mujoco.mj_integratePos(model, data.qpos, rng.normal(0, 2, model.nv), 1)
    data.qpos[:2] = rng.uniform(-1, 1, 2) * [0.45, 0.03]
    for address in model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]:
        data.qpos[address : address + 3] = rng.uniform([-0.1, -0.1, 0.02], [0.2, 0.1, 0.2])
    data.qvel[:] = rng.normal(0, 0.3, model.nv)
    return data


def pairs_of(geoms):
    return Counter(map(tuple, geoms.tolist()))


@pytest.fixture(scope="module")
def heap():
    return mujoco.MjModel.from_xml_string(HEAP.format(extra=""))


@pytest.mark.parametrize("seed", range(5))
def test_contacts_and_accelerations_are_mujocos_all_through_a_fall(heap, seed):
    data = scattered(heap, np.random.default_rng(seed))
    scene = collisions.bind(heap, data)
    solver = constraints.bind(heap, data, 1e-9)
    awake = np.arange(heap.ntree + 1) < heap.ntree
    touched = 0
    for _ in range(300):
        mujoco.mj_forward(heap, data)
        contacts = scene.contacts[: collisions.find_contacts(scene, awake)]
        assert pairs_of(contacts["geoms"]) == pairs_of(data.contact.geom)
        touched += len(contacts)
        expected = data.qacc.copy()
        pressing = data.contact.efc_address[data.contact.efc_address >= 0]
        data.qacc_warmstart[:] = 0
        constraints.accelerate(solver, contacts, awake)
        assert data.qacc_warmstart == pytest.approx(expected, abs=1e-5 * (1 + np.abs(expected).max()))
        assert contacts["force"].sum() == pytest.approx(data.efc_force[pressing].sum(), rel=1e-4, abs=1e-6)
        mujoco.mj_Euler(heap, data)
    assert touched > 600


def test_a_jump_to_another_state_leaves_nothing_behind(heap):
    rng = np.random.default_rng(0)
    data = mujoco.MjData(heap)
    scene = collisions.bind(heap, data)
    for jump in range(200):
        data.qpos[:] = scattered(heap, rng).qpos
        data.qpos[2] += 600 * (jump % 50 == 49)  # far enough for the odometers to start again
        mujoco.mj_fwdPosition(heap, data)
        count = collisions.find_contacts(scene, np.arange(heap.ntree + 1) < heap.ntree)
        assert pairs_of(scene.contacts["geoms"][:count]) == pairs_of(data.contact.geom)


def test_what_rests_is_woken_by_a_touch_and_else_only_listed(heap):
    rng = np.random.default_rng(1)
    data = mujoco.MjData(heap)
    scene = collisions.bind(heap, data)
    woken = []
    for _ in range(100):
        data.qpos[:] = scattered(heap, rng).qpos
        mujoco.mj_fwdPosition(heap, data)
        awake = np.arange(heap.ntree + 1) == 0
        count = collisions.add_resting_contacts(scene, awake, collisions.find_contacts(scene, awake))
        assert set(pairs_of(scene.contacts["geoms"][:count])) == set(pairs_of(data.contact.geom))
        trees = heap.body_treeid[heap.geom_bodyid[data.contact.geom]]
        both_move = trees[(trees >= 0).all(1)]
        assert (awake[both_move[:, 0]] == awake[both_move[:, 1]]).all()
        woken.append(awake.sum())
    assert min(woken) == 1 and max(woken) > 2


def test_a_scene_with_other_constraints_is_refused():
    tied = '<equality><connect body1="world" anchor="0 0 0" body2="last"/></equality>'
    model = mujoco.MjModel.from_xml_string(HEAP.format(extra=tied).replace("<body><joint", '<body name="last"><joint'))
    with pytest.raises(UserError, match=r"equality constraints.*engine=official"):
        constraints.bind(model, mujoco.MjData(model), 1e-9)


def test_a_weld_pulls_a_free_body_as_mujocos_does():
    leader = '<body name="leader" mocap="true"/></worldbody>'
    named = HEAP.replace("<body><freejoint/>", '<body name="led"><freejoint/>', 1)
    welded = named.format(extra='<equality><weld body1="led" body2="leader"/></equality>')
    model = mujoco.MjModel.from_xml_string(welded.replace("</worldbody>", leader))
    plain = mujoco.MjModel.from_xml_string(named.format(extra=""))
    rng = np.random.default_rng(0)
    data = scattered(model, rng)
    mover = {"dof": 2, "qpos": 2, "softness": np.r_[model.eq_solref[0], model.eq_solimp[0]]}
    scene = collisions.bind(model, data)
    solver = constraints.bind(plain, data, 1e-9, [mover])
    awake = np.arange(model.ntree + 1) < model.ntree
    for step in range(300):
        if step % 100 == 0:
            quat = rng.normal(size=4)
            data.mocap_pos[0], data.mocap_quat[0] = rng.uniform(0, 0.1, 3), quat / np.linalg.norm(quat)
            solver.welds["target"] = np.r_[data.mocap_pos[0], data.mocap_quat[0]]
        mujoco.mj_forward(model, data)
        constraints.accelerate(solver, scene.contacts[: collisions.find_contacts(scene, awake)], awake)
        assert data.qacc_warmstart == pytest.approx(data.qacc, abs=1e-5 * (1 + np.abs(data.qacc).max()))
        mujoco.mj_Euler(model, data)
