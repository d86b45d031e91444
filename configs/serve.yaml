# Serve a policy to openpi's clients, and to policy=ws://HOST:PORT.
#
#   vla-rl serve policy=runs/rl port=8000
#   vla-rl serve policy=runs/cloned steering=runs/critic host=0.0.0.0 api_key_env=POLICY_KEY

policy: null       # a checkpoint's folder or a hub id
host: 127.0.0.1    # 0.0.0.0: every address of this machine
port: 8000         # 0: any free one
api_key_env: null  # the name of an environment variable, which holds the key that clients must send
batch_size: 16     # the most observations in one pass of the policy
max_clients: 64    # connections at a time
steering: null     # a critic's folder or hub id, or random
candidates: 16     # chunks to pick from
beta: 0.0          # the pick's softmax temperature; 0 takes the best
greedy: true       # for clients that do not say; a steered policy always samples
temperature: 1.0   # of policy's samples
device: auto
