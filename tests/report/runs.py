"""Run folders written by hand, as the trainer documents them."""

import json

from PIL import Image

RESPONSES = [
    {"tokens": ["It", " is", " 7", ""], "margins": [0.0, -0.7, 3.0, 0.03], "correct": True},
    {"tokens": ["1", ""], "margins": [-2.5, 0.0], "correct": False},
    {"tokens": ["It", " is", " 7", ""], "margins": [0.0, -0.7, 3.0, 0.03], "correct": True},
]

HOSTILE = "</style></p>\"'><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}&amp;"


def healthy(step, **changes):
    """Return a line of metrics.jsonl that gives no warning, with `changes` applied."""
    line = {
        "step": step,
        "loss": 1 / step,
        "trust_fraction": 0.5,
        "entropy": 0.8,
        "response_length": 141.0,
        "accuracy": 0.5,
        "margin_mean": 0.1,
        "truncated_fraction": 0.01,
        "rollout_logprob_gap": 0.02,
        "skipped": False,
        "time/step": 10.0,
        "time/rollout": 6.0,
        "time/student": 3.0,
        "time/teacher": None,
    }
    return line | changes


def write_run(folder, metrics, **settings):
    """Write a run folder's config.json and metrics.jsonl, and return the folder."""
    folder.mkdir(parents=True)
    config = {"format_version": 1, "settings": {"method": "opd-v", **settings}, "versions": {"torch": "2.14"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    return folder


def write_sample(run, step, row=0, **changes):
    """Write one row's sample with its three views into a run folder, and return the sample's folder."""
    folder = run / "samples" / f"step_{step:06d}" / str(row)
    folder.mkdir(parents=True)
    for name in ("student", "positive", "negative"):
        Image.new("RGB", (40, 30), "teal").save(folder / f"{name}.jpg")
    sample = {
        "step": step,
        "row": row,
        "problem": "<image>\nWhich digit?",
        "answer": "7",
        "responses": RESPONSES,
    }
    (folder / "sample.json").write_text(json.dumps(sample | changes))
    return folder
