# Score a policy on LIBERO's official starts.
#
#   vla-rl eval policy=runs/rl setting=trained compare=runs/cloned
#   vla-rl eval policy=scripted env.tasks=libero_goal episodes=10
#   vla-rl eval policy=openvla/openvla-7b-finetuned-libero-spatial

defaults:
  - env: libero
  - _self_

policy: null       # a checkpoint's folder, a hub id, ws://HOST:PORT, or scripted; policy.KEY= sets its settings
compare: null      # a second policy, to run on the same starts
episodes: null     # for each task; null: the protocol's number
setting: official  # or trained: with the shift and perturbations that the policy was trained under
starts: official   # or reserved: the placements set aside for tuning
robustness: false  # also score under each perturbation in turn
steering: null     # a critic's folder or hub id, or random; it steers policy, not compare
candidates: 16     # chunks to pick from
beta: 0.0          # the pick's softmax temperature; 0 takes the best
greedy: true       # a steered policy always samples
temperature: 1.0   # of policy's samples
seed: 0            # of the policy's noise, if it is not greedy
device: auto
out: null          # null: a new folder under runs/
