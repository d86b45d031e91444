# A Panda with LIBERO's actions, state and cameras. Each row is a process.
defaults:
  - gymnasium
  - _self_

simulator: robosuite
state: [arm]
privileged: [object-state]
views: {agentview: agentview_image, wrist: robot0_eye_in_hand_image}
progress: reward
actions: libero
max_steps: 200
num_envs: 4
