_target_: vla_rl.progress.Dopamine
vlm: tanhuajie2001/Robo-Dopamine-GRM-3B  # a hub id or folder; with an endpoint, the served model's name
max_frames: 32  # three queries for each when fused, otherwise one
views: 3  # cameras: front, left wrist, right wrist
mode: fused  # or incremental, forward or backward
guard: null  # alpha of the consistency guard; null takes the plain mean
goal: null  # an image of the finished task; null takes the last frame of another, successful episode
temperature: 0.0  # the authors sample at 0.1
max_tokens: 32
template: null  # a text file to use as the prompt; the released checkpoints were tuned on the authors' own
endpoint: null  # the base URL of an OpenAI-compatible server; null runs the VLM in this process
api_key_env: null  # endpoint: the name of the variable that holds its key
concurrency: 8  # endpoint: requests in flight
timeout: 300.0  # endpoint: seconds of silence before a try is given up
retries: 6  # endpoint: further tries after a rate limit, a server error or a time-out
batch_size: 4  # in process: prompts in a batch
device: auto  # in process
