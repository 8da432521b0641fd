"""Plays `opdv` and `torchrun` for the launcher's tests, and notes each call."""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

words = sys.argv[1:]
role = {"serve": "serve", "data": "data", "train": "check"}.get(words[0], "train")
act = os.environ.get(f"ACT_{role.upper()}")
pids = [os.getpid()]
if role == "serve":
    pids.append(subprocess.Popen(["sleep", "600"]).pid)  # a worker that outlives its parent
with Path("calls.jsonl").open("a") as calls:
    place = {"node": os.environ["SLURMD_NODENAME"], "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
    place["binding"] = os.environ.get("SLURM_CPU_BIND_TYPE")
    calls.write(json.dumps({"role": role, "words": words, "pids": pids, **place}) + "\n")


def value(flag):
    return words[words.index(flag) + 1]


class Healthy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


if act == "fail":
    sys.exit(f"scripted failure of {role}")
if role == "serve":
    HTTPServer((value("--host"), int(value("--port"))), Healthy).serve_forever()
if role == "train":
    while Path("calls.jsonl").read_text().count('"role": "train"') < int(value("--nnodes")):
        time.sleep(0.1)  # the rendezvous
    run = Path(value("--save"))
    run.mkdir(parents=True, exist_ok=True)
    if act and "SLURM_RESTART_COUNT" not in os.environ:
        while act == "hang" or not (run / "stop").exists():
            time.sleep(0.1)
    elif not (run / "stop").exists():
        (run / "finished").touch()
