import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from vla_rl.types import Clip, Example


@pytest.fixture
def answer_cache(tmp_path, monkeypatch):
    """An empty cache of VLM answers."""
    monkeypatch.setenv("VLA_RL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "vlm"


@pytest.fixture(scope="session")
def smolvlm():
    return "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="session")
def grey_clip():
    """Clips of plain frames, each known by its grey level. Each further camera is 100 lighter."""

    def make(levels, cameras=1, examples=(), seed=0, size=(24, 32)):
        frames = np.array(levels, np.uint8)[:, None, None, None] * np.ones((*size, 3), np.uint8)
        shown = tuple(Example(make(x), "the example's task", np.linspace(0, 1, len(x))) for x in examples)
        return Clip({f"camera{k}": frames + 100 * k for k in range(cameras)}, shown, seed)

    return make


class Request:
    def __init__(self, headers, body):
        self.headers, self.body = headers, body
        self.images, self.text = [], ""  # in the text, an image is its grey level in square brackets
        for part in body["messages"][-1]["content"]:
            if part["type"] == "text":
                self.text += part["text"]
            else:
                data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
                self.images.append(np.asarray(Image.open(io.BytesIO(data))))
                self.text += f"[{self.images[-1][0, 0, 0]}]"
        self.levels = [int(image[0, 0, 0]) for image in self.images]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.inquiries.append((self.path, self.headers))
        owner = "vllm" if self.server.vllm else "someone"
        self.reply(200, json.dumps({"data": [{"id": "scripted", "owned_by": owner}]}), {})

    def tokenize(self, parts):
        """As vLLM does for a chat template that takes strings. A token is a character."""
        if self.server.vllm == "behind a proxy":
            return self.reply(404, "", {})
        if self.server.vllm != "--interleave-mm-strings":
            parts = sorted(parts, key=lambda part: part["type"] == "text")
        text = "\n".join(part.get("text", "<image>") for part in parts)
        self.reply(200, json.dumps({"tokens": list(text.encode())}), {})

    def do_POST(self):
        request = Request(self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if self.path == "/tokenize":
            self.server.inquiries.append((self.path, self.headers))
            return self.tokenize(request.body["messages"][0]["content"])
        self.server.requests.append(request)
        reply = self.server.script(request)
        if isinstance(reply, list):
            tops = [[{"token": token, "logprob": p} for token, p in step.items()] for step in reply]
            steps = [top[0] | {"top_logprobs": top} for top in tops]
            text = "".join(step["token"] for step in steps).removesuffix("<|im_end|>")
            reply = {"message": {"content": text}, "logprobs": {"content": steps}}
        if isinstance(reply, str):
            reply = {"message": {"content": reply}}
        if isinstance(reply, dict):
            reply = 200, json.dumps({"choices": [reply], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}), {}
        self.reply(*reply)

    def reply(self, status, body, headers):
        try:
            self.send_response(status)
            for name, value in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())
        except ConnectionError:  # the client timed out
            pass

    def log_message(self, *args):
        pass


@pytest.fixture
def scripted(answer_cache):
    """Make a model whose endpoint follows a script: for faults, and for answers that no small VLM can give.

    The script takes a Request, and returns a text, a list of {token: log-probability} with the chosen token first,
    a whole choice, or (status, body, headers). The model's `requests` lists the chat requests that the server
    received, and `inquiries` the others. With `vllm`, the server says that it is vLLM, and how it was started.
    """
    servers = []

    def make(kind, script, vllm=None, **settings):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.script, server.requests = script, []
        server.vllm, server.inquiries = vllm, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        model = kind(vlm="scripted", endpoint=f"http://127.0.0.1:{server.server_port}/v1", **settings)
        model.requests, model.inquiries = server.requests, server.inquiries
        return model

    yield make
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="session")
def qwen(smolvlm, tmp_path_factory):
    """A small random Qwen3-VL, the default's family. Its positions depend on the images."""
    import transformers as tf

    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = tf.AutoTokenizer.from_pretrained(smolvlm)
    marks = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
    tokenizer.add_tokens([*marks.values(), "<|vision_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend", "eos_token": "<|im_end|>"}')
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor", "patch_size": 16,'
        '"size": {"shortest_edge": 1024, "longest_edge": 4096}}'
    )
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for c in m.content %}"
        "{{ c.text if c.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    text = {"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in marks.items()}
    config = tf.Qwen3VLConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]}, **ids)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        tf.Qwen3VLForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)
