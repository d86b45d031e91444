# ManiSkill 3, on its CPU back end unless env.settings.sim_backend=physx_cuda.
defaults:
  - gymnasium
  - _self_

simulator: maniskill
state: [agent, extra/tcp_pose]
privileged: [extra]
views: {agentview: sensor_data/base_camera/rgb}
progress: reward
num_envs: 4
