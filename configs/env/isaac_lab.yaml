# Isaac Lab. Success is the task's termination term of that name.
defaults:
  - gymnasium
  - _self_

simulator: isaac_lab
state: [policy]
num_envs: 256
