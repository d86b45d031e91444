# Train a Q function offline, to steer a policy with.
#
#   vla-rl critic policy=runs/cloned data=runs/demos,runs/rollouts out=runs/q
#   vla-rl eval policy=runs/cloned steering=runs/q

policy: null         # lends its frozen backbone, and for calql its samples
data: null           # one or more runs of `vla-rl demos`; rollouts=true records a policy's
method: calql        # or deas, iql
steps: 4000
discount: 0.95       # for each chunk
inner_discount: 0.9  # for each step within a chunk
expectile: 0.7       # deas and iql
conservatism: 5.0    # calql
temperature: 1.0     # calql: of the policy's samples
seed: 0
device: auto
out: null            # null: a new folder under runs/
