_target_: vla_rl.progress.VLAC
vlm: InternRobotics/VLAC  # a hub id or folder; with an endpoint, the served model's name
max_frames: 32  # one query for each neighbouring pair
shots: 0  # 1 shows a successful episode as the reference
example_frames: 9  # in the reference; 11 at most
accumulation: default  # or inverse or mixed: what a negative score takes away
soft: false  # average over the likely numbers; an endpoint must give log-probabilities
endpoint: null  # the base URL of an OpenAI-compatible server; null runs the VLM in this process
api_key_env: null  # endpoint: the name of the variable that holds its key
concurrency: 8  # endpoint: requests in flight
timeout: 300.0  # endpoint: seconds of silence before a try is given up
retries: 6  # endpoint: further tries after a rate limit, a server error or a time-out
batch_size: 4  # in process: prompts in a batch
device: auto  # in process
