_target_: vla_rl.sim.env.LiberoEnv
tasks: null       # suites, tasks such as libero_goal/3, or .bddl files; null: the policy's own
engine: cpu       # or warp, for a GPU (docs/engines.md); or official: LIBERO itself
renderer: cpu     # or opengl, for the cpu engine
protocol: openvla # or simplevla_rl, lerobot
max_steps: null   # null: the protocol's limit
shift: null       # [x, y] in metres for the objects that the goal moves, or {object: [x, y]}
perturb: null     # any of layout, camera, lighting, arm, textures, noise, instruction
cameras: null     # agentview, wrist; null: the policy's
image_size: null  # null: the policy's
num_envs: null    # null: 16, or one for each core (at most 4) with the official engine
threads: null     # null: one for each core, shared among a machine's ranks
overlap: false    # move half of the rows while the policy decides for the others; for a GPU or a server
max_contacts: null  # engine=warp: room for each row's contacts; null: 512
