_target_: vla_rl.progress.GVL
vlm: Qwen/Qwen3-VL-8B-Instruct  # a hub id or folder; with an endpoint, the served model's name
max_frames: 16  # the anchor and 15 shuffled frames, as in OpenGVL; the GVL paper takes 30
image_size: 244  # frames are stretched to this square; null keeps them whole
shots: 0  # labelled example episodes
example_frames: 15  # in each of them
temperature: 0.0  # OpenGVL samples at 1
max_tokens: null  # null: 128 and 48 for each frame in process, the server's own limit on an endpoint
template: null  # a text file to use as the prompt
endpoint: null  # the base URL of an OpenAI-compatible server; null runs the VLM in this process
api_key_env: null  # endpoint: the name of the variable that holds its key
concurrency: 8  # endpoint: requests in flight
timeout: 300.0  # endpoint: seconds of silence before a try is given up
retries: 6  # endpoint: further tries after a rate limit, a server error or a time-out
batch_size: 4  # in process: prompts in a batch
device: auto  # in process
