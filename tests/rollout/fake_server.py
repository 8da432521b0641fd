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
    """Listens on a free loopback port from when it is made.

    Attributes:
        faults: By path, a list of what its next calls meet. A fault is None, a status, "hang", "cut",
            "restart", the reply's bytes, or a function that changes the reply in place; or a pair of one of
            those and headers.
        calls: The path and the body of every request so far.
        keys: Every Authorization header that it has seen.
        files: The tensors of each file of the last push through the disk.
        stamp: Its weight version.
        delay: The seconds that a chat completion takes.
        most_busy: The most chat completions that it has had at once.
        closing: Set this to end every hang and delay.
    """

    def __init__(self, model, prompts):
        self.model = model
        self.prompts = prompts
        self.faults = defaultdict(list)
        self.calls = []
        self.keys = set()
        self.files = []
        self.stamp = "default"
        self.delay = 0.0
        self.busy = 0
        self.most_busy = 0
        self.closing = threading.Event()
        self.lock = threading.Lock()
        self.port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        """Listen in a thread, on the same port as before if there was one."""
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
        """Stop listening, for good or for a while, and lose the stamp as a real restart does."""
        self.http.shutdown()
        self.http.server_close()
        self.stamp = "default"
        if for_seconds:
            threading.Timer(for_seconds, self.start).start()

    def bodies(self, path):
        """Return the bodies of the requests to this path so far."""
        return [body for called_path, body in self.calls if called_path == path]

    def handle(self, http):
        """Note one request, and answer it with its path's next fault, if there is one."""
        path = http.path.partition("?")[0]
        length = int(http.headers.get("Content-Length", 0))
        body = json.loads(http.rfile.read(length) or "{}")
        authorization = http.headers.get("Authorization")
        with self.lock:
            self.calls.append((path, body))
            self.keys.add(authorization)
            fault = self.faults[path].pop(0) if self.faults[path] else None

        if fault == "hang":
            self.closing.wait()
            return
        if fault == "restart":
            self.stop(for_seconds=0.3)
            return

        headers = {}
        if isinstance(fault, tuple):
            fault, headers = fault
        if isinstance(fault, int):
            status = fault
            reply = {"error": f"scripted, for {authorization}"}
        else:
            status = 200
            reply = self.answer(path, body)
        if callable(fault):
            fault(reply)
        content = fault if isinstance(fault, bytes) else json.dumps(reply).encode()
        send_reply(http, status, headers, content, is_cut=fault == "cut")

    def answer(self, path, body):
        """Return the reply of a healthy server."""
        if path == CHAT:
            return self.chat(body)
        if path == "/update_weight_version":
            self.stamp = body["new_version"]
        if path == "/collective_rpc":
            folder = Path(body["kwargs"]["weights_path"])
            self.files = [load_file(file) for file in sorted(folder.iterdir())]
        replies = {
            "/v1/models": {"data": [{"id": "x", "root": str(self.model.folder), "max_model_len": 9216}]},
            "/server_info": {"vllm_config": {"model_config": {}}, "vllm_env": {}},
            "/weight_info": {"weight_version": self.stamp},
            "/reset_prefix_cache": {"success": True},
            "/get_world_size": {"world_size": 2},
        }
        return replies.get(path, {})

    def chat(self, body):
        """Answer with a token that the seed decides, then an end token. Each has a log-probability of -5."""
        with self.lock:
            self.busy += 1
            self.most_busy = max(self.most_busy, self.busy)
        self.closing.wait(self.delay)
        with self.lock:
            self.busy -= 1
            prompt = self.prompts.build(view_of(body))

        whole_response = [body["seed"] % 200, body["stop_token_ids"][0]]
        token_ids = whole_response[: body["max_completion_tokens"]]
        choices = [
            {
                "index": index,
                "token_ids": list(token_ids),
                "logprobs": {"content": [{"logprob": -5.0} for _ in token_ids]},
                "finish_reason": "stop" if token_ids == whole_response else "length",
            }
            for index in range(body["n"])
        ]
        return {"prompt_token_ids": prompt.token_ids.tolist(), "choices": choices}


def send_reply(http, status, headers, content, is_cut):
    """Send an HTTP reply. One that `is_cut` announces all its content, and sends half."""
    http.send_response(status)
    for name, value in headers.items():
        http.send_header(name, value)
    http.send_header("Content-Length", str(len(content)))
    http.end_headers()
    if is_cut:
        content = content[: len(content) // 2]
    http.wfile.write(content)


def view_of(body):
    """Return the text and images that a chat request's body shows the model."""
    images = []
    turns = []
    for message in body["messages"]:
        text = ""
        for item in message["content"]:
            text += item.get("text", IMAGE_MARK)
            if "image_url" in item:
                images.append(open_data_url(item["image_url"]["url"]))
        turns.append(Turn(message["role"], text))
    return View(turns[-1].text, tuple(images), context=tuple(turns[:-1]))


def open_data_url(url):
    encoded = url.partition(",")[2]
    return Image.open(io.BytesIO(base64.b64decode(encoded)))
