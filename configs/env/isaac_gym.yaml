# Isaac Gym's VecTask, in the Python that env.settings.python names.
defaults:
  - gymnasium
  - _self_

simulator: isaac_gym
state: [obs]
success: null
num_envs: 256
