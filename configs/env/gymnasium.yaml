# Any gymnasium environment. Keys are paths such as agent/qpos; docs/engines.md explains them.
_target_: vla_rl.sim.gym.GymEnv
simulator: gymnasium
tasks: null        # one id, or PACKAGE:ID; null: the policy's own
settings: null     # arguments of the simulator, as env.settings.NAME=VALUE
state: [all]       # keys of the numbers that the policy reads; all: an observation that is one array
privileged: []     # keys that only PPO's critic reads
views: null        # each camera's key, as env.views.NAME=KEY
success: success   # a key of info, or terminated, or reward (above 0), or null
progress: null     # from 0 to 1: a key of info, or reward; null: success alone
actions: null      # what they mean, as for sft; null: the simulator's own
instruction: null  # null: the task's name
cameras: null      # null: the policy's, or all views for a new one
image_size: null   # null: the policy's, or 64 for a new one
max_steps: null    # null: the simulator's limit
num_envs: 16
