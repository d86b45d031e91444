_target_: vla_rl.progress.TOPReward
vlm: Qwen/Qwen3-VL-8B-Instruct  # a hub id or folder; with an endpoint, the served model's name
max_frames: 16  # one query for each
image_size: 448  # frames are stretched to this square; null keeps them whole
min_span: 0.5  # a smaller range of log-probabilities is not stretched to fill 0..1
new_turn: false  # endpoint: true for a server that cannot continue the user's text, as vLLM can
template: null  # a text file to use as the prompt
endpoint: null  # the base URL of an OpenAI-compatible server; null runs the VLM in this process
api_key_env: null  # endpoint: the name of the variable that holds its key
concurrency: 8  # endpoint: requests in flight
timeout: 300.0  # endpoint: seconds of silence before a try is given up
retries: 6  # endpoint: further tries after a rate limit, a server error or a time-out
batch_size: 4  # in process: prompts in a batch
device: auto  # in process
