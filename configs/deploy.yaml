# Run a policy on an arm through ROS 2, record it, and improve it there.
#
#   vla-rl deploy robot=arm.yaml policy=operator instruction="put the cup on the plate" out=runs/demos
#   vla-rl deploy robot=arm.yaml policy=runs/cloned dry_run=true
#   vla-rl deploy robot=arm.yaml policy=runs/cloned recipe=arm reward.model=runs/critic episodes=200
#
# algorithm=ppo or grpo learns between episodes, from the operator's verdict or from reward=; `vla-rl train --help` lists
# their keys. reward=pairs also lets its model end an episode. None of this replaces a hardware stop.

defaults:
  - algorithm: null
  - reward: null
  - _self_
  - recipe: null

robot: null        # a profile's file, or simulated; several, with commas, feed one learner
policy: null       # a checkpoint's folder, a hub id, ws://HOST:PORT, or operator; policy.KEY= sets its settings
instruction: null  # null: the policy's own, if it has only one
dry_run: false     # check everything, and move nothing
episodes: 10       # of all arms together
max_steps: 400     # in an episode
demos: null        # demonstrations for algorithm.imitation, beside the operator's guidance
steering: null     # a critic's folder or hub id, or random
candidates: 16     # chunks to pick from
beta: 0.0          # the pick's softmax temperature; 0 takes the best
greedy: true       # a policy that is steered, or learns, always samples
temperature: 1.0   # of policy's samples; one that learns takes algorithm.temperature
seed: 0
device: auto
out: null          # null: a new folder under runs/
