<!-- An SO-101 of boxes and capsules, at a table with a cube and a mat. Lengths, masses, ranges and the servos' figures are
     those of TheRobotStudio's SO-ARM100 (Simulation/SO101, new calibration). x is forward, and z is up. -->
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.004" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <visual>
    <quality shadowsize="0" offsamples="0" numslices="8" numstacks="4" numquads="1"/>
    <headlight ambient="0.5 0.5 0.5" diffuse="0.5 0.5 0.5" specular="0 0 0"/>
  </visual>
  <default>
    <joint axis="0 1 0" damping="0.6" frictionloss="0.052" armature="0.028"/>
    <position kp="17.8" forcerange="-3.35 3.35"/>
    <default class="link">
      <geom type="capsule" size="0.017" rgba="0.95 0.8 0.2 1" contype="0" conaffinity="0"/>
    </default>
    <default class="finger">
      <geom type="box" rgba="0.95 0.8 0.2 1" conaffinity="0" condim="4" friction="1 0.01" solref="0.01 1"/>
    </default>
  </default>

  <worldbody>
    <geom name="table" type="plane" size="1 1 1" rgba="0.55 0.5 0.45 1"/>
    <camera name="front" pos="0.42 0 0.26" xyaxes="0 1 0 -0.75 0 0.66" fovy="52"/>
    <geom class="link" type="box" pos="0.02 0 0.03" size="0.04 0.035 0.03"/>

    <body pos="0.0388 0 0.0624">
      <joint name="shoulder_pan" axis="0 0 -1" range="-1.92 1.92"/>
      <geom class="link" fromto="0 0 0 0.0304 0 0.0542" mass="0.1"/>
      <body pos="0.0304 0 0.0542">
        <joint name="shoulder_lift" range="-1.745 1.745"/>
        <geom class="link" fromto="0 0 0 0.028 0 0.1126" mass="0.103"/>
        <body pos="0.028 0 0.1126">
          <joint name="elbow_flex" range="-1.69 1.69"/>
          <geom class="link" fromto="0 0 0 0.1349 0 0.0052" mass="0.104"/>
          <body pos="0.1349 0 0.0052">
            <joint name="wrist_flex" range="-1.658 1.658"/>
            <geom class="link" fromto="0 0 0 0.0611 0 0" mass="0.079"/>
            <body pos="0.0611 0 0">
              <joint name="wrist_roll" axis="-1 0 0" range="-2.74 2.74"/>
              <geom class="link" type="box" pos="0.018 0 0" size="0.018 0.015 0.022" mass="0.07"/>
              <geom class="finger" pos="0.068 0 -0.012" size="0.033 0.009 0.004" mass="0.017"/>
              <camera name="wrist" pos="0.01 0.06 0.01" xyaxes="0 0 1 0.45 0.89 0" fovy="75"/>
              <body pos="0.0234 0 0.0202">
                <joint name="gripper" axis="0 -1 0" range="-0.175 1.745"/>
                <geom class="finger" pos="0.039 0 -0.003" euler="0 0.17 0" size="0.039 0.009 0.004" mass="0.012"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>

    <body name="mat" mocap="true">
      <geom name="mat" type="cylinder" size="0.03 0.001" rgba="0.1 0.3 0.9 1" contype="0" conaffinity="0"/>
    </body>
    <body name="cube">
      <freejoint name="cube"/>
      <geom name="cube" type="box" size="0.0125 0.0125 0.0125" mass="0.02" rgba="0.9 0.1 0.1 1" solref="0.01 1"/>
    </body>
  </worldbody>

  <actuator>
    <position joint="shoulder_pan"/>
    <position joint="shoulder_lift"/>
    <position joint="elbow_flex"/>
    <position joint="wrist_flex"/>
    <position joint="wrist_roll"/>
    <position joint="gripper"/>
  </actuator>
</mujoco>
