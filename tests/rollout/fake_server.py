"""A stand-in for vLLM, only for faults: it has no model, and each test says how it goes wrong."""

import base64
import contextlib
import io
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from PIL import Image
from safetensors.torch import load_file

from megatron_opdv.data.types import IMAGE_MARK, Turn, View

CHAT = "/v1/chat/completions"


class Listener(ThreadingHTTPServer):
    request_queue_size = 128


class FakeServer:
    """`faults[path]` lists what the next calls of that path meet.

    A fault is None, a status, "hang", "cut", "restart", the reply's bytes, or a function that changes the
    reply in place; or a pair of one of those and headers.
    """

    def __init__(self, model, prompts):
        self.model, self.prompts = model, prompts
        self.faults = defaultdict(list)
        self.calls, self.keys, self.files = [], set(), []
        self.stamp, self.port, self.delay = "default", 0, 0.0
        self.busy = self.most_busy = 0
        self.closing, self.lock = threading.Event(), threading.Lock()
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        fake = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with contextlib.suppress(ConnectionError):
                    fake.handle(self)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self.http = Listener(("127.0.0.1", self.port), Handler)
        self.port = self.http.server_address[1]
        threading.Thread(target=self.http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self, for_seconds=None):
        self.http.shutdown()
        self.http.server_close()
        self.stamp = "default"
        if for_seconds:
            threading.Timer(for_seconds, self.start).start()

    def bodies(self, path):
        return [body for called, body in self.calls if called == path]

    def handle(self, http):
        path = http.path.partition("?")[0]
        body = json.loads(http.rfile.read(int(http.headers.get("Content-Length", 0))) or "{}")
        with self.lock:
            self.calls.append((path, body))
            self.keys.add(http.headers.get("Authorization"))
            fault = self.faults[path].pop(0) if self.faults[path] else None
        if fault == "hang":
            return self.closing.wait()
        if fault == "restart":
            return self.stop(for_seconds=0.3)
        fault, headers = fault if isinstance(fault, tuple) else (fault, {})
        if isinstance(fault, int):
            status, reply = fault, {"error": f"scripted, for {http.headers.get('Authorization')}"}
        else:
            status, reply = 200, self.answer(path, body)
        if callable(fault):
            fault(reply)
        content = fault if isinstance(fault, bytes) else json.dumps(reply).encode()
        http.send_response(status)
        for name, value in headers.items():
            http.send_header(name, value)
        http.send_header("Content-Length", str(len(content)))
        http.end_headers()
        http.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    def answer(self, path, body):
        if path == CHAT:
            return self.chat(body)
        if path == "/update_weight_version":
            self.stamp = body["new_version"]
        if path == "/collective_rpc":
            self.files = [load_file(file) for file in sorted(Path(body["kwargs"]["weights_path"]).iterdir())]
        return {
            "/v1/models": {"data": [{"id": "x", "root": str(self.model.folder), "max_model_len": 9216}]},
            "/server_info": {"vllm_config": {"model_config": {}}, "vllm_env": {}},
            "/weight_info": {"weight_version": self.stamp},
            "/reset_prefix_cache": {"success": True},
            "/get_world_size": {"world_size": 2},
        }.get(path, {})

    def chat(self, body):
        with self.lock:
            self.busy += 1
            self.most_busy = max(self.most_busy, self.busy)
        self.closing.wait(self.delay)
        with self.lock:
            self.busy -= 1
            prompt = self.prompts.build(view_of(body))
        ids = [body["seed"] % 200, body["stop_token_ids"][0]][: body["max_completion_tokens"]]
        choices = [
            {
                "index": index,
                "token_ids": list(ids),
                "logprobs": {"content": [{"logprob": -5.0} for _ in ids]},
                "finish_reason": "stop" if len(ids) == 2 else "length",
            }
            for index in range(body["n"])
        ]
        return {"prompt_token_ids": prompt.token_ids.tolist(), "choices": choices}


def view_of(body):
    """What a request shows the model."""
    messages = body["messages"]
    urls = [item["image_url"]["url"] for each in messages for item in each["content"] if "image_url" in item]
    images = tuple(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls)
    *context, last = (
        Turn(each["role"], "".join(item.get("text", IMAGE_MARK) for item in each["content"]))
        for each in messages
    )
    return View(last.text, images, context=tuple(context))
