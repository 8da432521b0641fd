"""`opdv eval`, with scripted responses for the arithmetic, and with real small models."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from megatron_opdv.cli import main
from megatron_opdv.cli.evaluate import parse
from megatron_opdv.data.images import load_image
from megatron_opdv.evaluation.judge import read_verdict
from megatron_opdv.evaluation.output import open_journal
from megatron_opdv.migrations.fingerprints import quick_part
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Response
from tests.evaluation.benchmark_files import mmstar, png, write_all

# The answers are ADBB; C, 6, truck, B, 12; ABCD three times, twice; ABCDE twice.
SCRIPT = {
    "vstar": ["Rubber.", "Answer: D", "A or B", "(A)"],
    "zoombench": ["**C**", "There are six.", "A lorry.", "B", "11 or 12"],
    "hrbench-4k": [*"ABCD", *"AAAA", "star", "It is a star.", "moon", "moon"],
    "hrbench-8k": [*"ABCD", *"ABCD", *"BCDA"],
    "mme-realworld": ["A", "B", "C", "A", "A"],
    "mme-realworld-cn": ["答案：A", "蓝色", "无法确定", "选D", "（E）"],
}


class Scripted:
    """Stands in for the engine, and gives the texts in `responses` in order.

    A KeyboardInterrupt among them is raised.
    """

    def __init__(self, folder):
        self.builder = load_prompt_builder(folder)
        self.responses = []
        self.prompts = []  # of every request so far
        self.calls = []  # the number of requests in each call

    def generate(self, requests, sampling):
        assert (sampling.n, sampling.temperature) == (1, 0)
        self.prompts += [request.prompt for request in requests]
        self.calls.append(len(requests))
        texts = [self.responses.pop(0) for _ in requests]
        if KeyboardInterrupt in texts:
            raise KeyboardInterrupt
        return [[self._response(text)] for text in texts]

    def close(self):
        pass

    def _response(self, text):
        token_ids = tuple(self.builder.encode(text))
        return Response(token_ids, truncated=text == "11 or 12")


@pytest.fixture
def engine(tiny_model, monkeypatch):
    """A `Scripted` engine, which `opdv eval` gets in place of the embedded one."""
    scripted = Scripted(tiny_model("qwen3_vl"))
    monkeypatch.setattr("megatron_opdv.evaluation.loading.embedded_engine", lambda *_: scripted)
    return scripted


@pytest.fixture
def copies(tmp_path):
    """For each of the paper's benchmarks, the value of --benchmark that names a small copy of it."""
    return {name: f"{name}={folder}" for name, folder in write_all(tmp_path).items()}


@pytest.fixture
def evaluate(tiny_model, tmp_path):
    """A function that runs `opdv eval`, checks its status, and returns each model's part of results.json."""

    def run(*flags, models=None, status=0):
        models = models or [tiny_model("qwen3_vl")]
        arguments = ["eval", "--hf-model", *models, "--output", tmp_path / "out", *flags]
        assert main([str(argument) for argument in arguments]) == status
        if status:
            return None
        results = json.loads((tmp_path / "out/results.json").read_text())
        return list(results["models"].values())

    return run


def data_file(folder, answers, name="test.jsonl"):
    """Write a row with an image of its own for each of `answers`, and return the file's path."""
    folder.mkdir(exist_ok=True)
    lines = []
    for index, answer in enumerate(answers):
        (folder / f"{index}.png").write_bytes(png(80 * index % 256))
        row = {"images": [f"{index}.png"], "problem": "<image>Which digit?", "answer": answer}
        lines.append(json.dumps(row) + "\n")
    (folder / name).write_text("".join(lines))
    return folder / name


def test_the_six_columns_equal_totals_worked_out_by_hand(evaluate, engine, copies, capsys, tmp_path):
    engine.responses = [text for texts in SCRIPT.values() for text in texts]
    (model,) = evaluate("--benchmark", *copies.values())
    scores = model["scores"]
    counts = [(s["right"], s["rows"], s["unread"], s["truncated"]) for s in scores.values()]
    assert counts == [(2, 4, 1, 0), (3, 5, 1, 1), (7, 12, 0, 0), (8, 12, 0, 0), (3, 5, 0, 0), (4, 5, 1, 0)]
    categories = {
        name: {c: part["accuracy"] for c, part in s["categories"].items()} for name, s in scores.items()
    }
    assert categories["vstar"] == {"direct_attributes": 2 / 3, "relative_position": 0}
    assert categories["hrbench-4k"] == {"single": 5 / 8, "cross": 2 / 4}
    assert categories["mme-realworld"]["Perception"] == 3 / 4
    assert categories["mme-realworld"]["Perception/Monitoring"] == 1
    assert scores["hrbench-8k"]["low"] == pytest.approx(0.2077, abs=1e-4)  # as 2 of 3, not as 8 of 12

    printed = capsys.readouterr().out
    lines = [[cell.strip() for cell in line.split("|")[2:-1]] for line in printed.splitlines()]
    assert ["V*", "ZoomBench", "HR-4K", "HR-8K", "MME-RW", "MME-RW-CN", "Average"] in lines
    assert ["50.00", "60.00", "58.33", "66.67", "60.00", "80.00", "62.50"] in lines
    assert "vstar, row 2: 'A or B'" in printed
    unread = json.loads((tmp_path / "out" / model["folder"] / "unread.json").read_text())["unread"]
    assert [entry["response"] for entry in unread] == ["A or B", "11 or 12", "无法确定"]


def test_two_models_are_compared_question_by_question(evaluate, engine, copies, tiny_model, capsys):
    engine.responses = [*"ADAA", *"BDBB"]
    models = [tiny_model("qwen3_vl"), tiny_model("qwen3_vl", tied=True)]
    _, second = evaluate("--benchmark", copies["vstar"], models=models)
    change = second["paired"]["scores"]["vstar"]
    assert (change["difference"], change["gained"], change["lost"], change["p_value"]) == (0.25, 2, 1, 1)
    assert [(c["gained"], c["lost"]) for c in change["categories"].values()] == [(1, 1), (1, 0)]
    assert "+25.00" in capsys.readouterr().out


def test_resumes_after_an_interrupt_and_a_torn_line(evaluate, engine, copies, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_opdv.evaluation.responses.EMBEDDED_BATCH_SIZE", 2)
    engine.responses = ["A", "D", "B", KeyboardInterrupt]
    evaluate("--benchmark", copies["vstar"], status=130)
    (path,) = (tmp_path / "out").glob("*/vstar-*.jsonl")
    path.write_bytes(path.read_bytes()[:-9])
    engine.responses = ["D", "B", "A"]
    (model,) = evaluate("--benchmark", copies["vstar"])
    assert [json.loads(line)["response"] for line in path.read_text().splitlines()] == ["A", "D", "B", "A"]
    assert evaluate("--benchmark", copies["vstar"]) == [model] and model["scores"]["vstar"]["right"] == 3

    with open_journal(path):
        evaluate("--benchmark", copies["vstar"], status=2)
    for damage in (b"[]\n", b'{"format_version": 2}\n', b'{"row": 0, "response": null}\n'):
        path.write_bytes(damage)
        evaluate("--benchmark", copies["vstar"], status=2)
        assert path.read_bytes() == damage


def lines_of(folder, pattern):
    """Return the records of the one file under `folder` that matches `pattern`."""
    (path,) = folder.glob(pattern)
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_rows_go_16_at_a_time_but_a_folder_begun_one_at_a_time_resumes_so(evaluate, engine, tmp_path):
    path, out = data_file(tmp_path / "data", ["1"] * 18), tmp_path / "out"
    engine.responses = ["1"] * 18
    new = out / evaluate("--data-path", path)[0]["folder"]
    assert engine.calls == [16, 2]
    # The folder as the first release named it, interrupted after 15 rows, with no verdicts.
    identity = json.loads((new / "settings.json").read_text()) | {"engine": "embedded, torch.float32"}
    identity["weights"] = quick_part(identity["weights"])
    (new / "settings.json").write_text(json.dumps(identity))
    del identity["format_version"], identity["model"]
    ending = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    assert not new.name.endswith(ending)
    old = new.rename(out / (new.name[:-8] + ending))
    stored = {"format_version": 1, "problem": "?", "answer": "1", "response": "2", "truncated": False}
    next(old.glob("test-*")).write_text("".join(json.dumps(stored | {"row": i}) + "\n" for i in range(15)))
    engine.responses, engine.calls = ["1"] * 3, []
    assert evaluate("--data-path", path)[0]["folder"] == old.name and engine.calls == [1, 1, 1]
    assert [line["correct"] for line in lines_of(old, "test-*")] == [False] * 15 + [True] * 3


def test_each_rows_verdict_anls_and_character_errors(evaluate, engine, tmp_path, capsys):
    path = data_file(tmp_path / "data", ["15.90", "Coca Cola", "7"])
    engine.responses = ["15.80", "coca cola", "7 or 1"]
    score = evaluate("--data-path", path)[0]["scores"]["test"]
    assert (score["anls"], score["cer"]) == pytest.approx(((0.8 + 1 + 0) / 3, (1 + 2 + 5) / 15))
    assert "53.33" in capsys.readouterr().out
    evaluate("--data-path", path, "--limit", 1)  # must keep the other rows' lines whole
    lines = lines_of(tmp_path / "out", "*/test-*")
    assert [(line["correct"], line["unread"], line["anls"], line["cer"]) for line in lines] == [
        (False, False, 0.8, 0.2),
        (True, False, 1, 2 / 9),
        (False, True, 0, 5),
    ]


def test_any_accepted_answer_is_right(evaluate, engine, tmp_path):
    engine.responses = ["truck", "lorry", "van"]
    score = evaluate("--data-path", data_file(tmp_path / "data", [["truck", "lorry"]] * 3))[0]["scores"][
        "test"
    ]
    assert (score["right"], score["exact"], score["unread"], score["anls"]) == (2, 2, 0, 2 / 3)


def test_mmstar_is_scored_when_named_and_is_no_default(evaluate, engine, tmp_path):
    engine.responses = ["The cup is under the shelf.", "sample B", "B", "(C) 60°", "A cat."]
    score = evaluate("--benchmark", f"mmstar={mmstar(tmp_path / 'star')}")[0]["scores"]["mmstar"]
    assert [line["correct"] for line in lines_of(tmp_path / "out", "*/mmstar-*")] == [True] * 4 + [False]
    assert score["anls"] is None and score["categories"]["math/geometry"]["accuracy"] == 1
    assert list(parse(["--hf-model", "m"]).benchmarks) == list(SCRIPT)


def test_responses_are_not_reused_under_other_settings_or_data(evaluate, engine, tmp_path):
    path = data_file(tmp_path / "data", ["1"])
    engine.responses = list("12121")
    right = [
        evaluate("--data-path", path, *flags)[0]["scores"]["test"]["right"]
        for flags in (
            [],
            ["--max-pixels", "256"],
            ["--max-response-length", "9"],
            ["--min-pixels", "4096"],
            [],
        )
    ]
    assert right == [1, 0, 1, 0, 1] and engine.responses == ["1"]
    assert len(engine.prompts[1].token_ids) < len(engine.prompts[0].token_ids)
    evaluate("--data-path", data_file(tmp_path / "data", ["2"]))
    assert not engine.responses


def test_a_bad_row_is_named_or_skipped(evaluate, engine, tmp_path, capsys):
    path = data_file(tmp_path / "data", ["1", None, "3", "4"])
    (path.parent / "2.png").write_bytes(b"no image")
    evaluate("--data-path", path, status=2)
    assert "line 2: there is no `answer`" in capsys.readouterr().err and not engine.prompts
    engine.responses = ["1", "4"]
    score = evaluate("--data-path", path, "--on-bad-row", "skip")[0]["scores"]["test"]
    assert (score["right"], score["rows"], score["skipped"]) == (2, 3, 2)
    assert "line 3" in capsys.readouterr().err
    evaluate("--data-path", data_file(tmp_path / "long", ["1"]), "--max-response-length", "65530", status=2)
    assert "line 1: its prompt has" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--benchmark", "mmmu"], "Choose from vstar"),
        (["--benchmark", "vstar=a", "vstar=b"], "twice"),
        (["--judge-model", "m"], "go together"),
        (["--weights", "teacher"], "no effect"),
        (["--data-path", "absent.jsonl"], "does not exist"),
    ],
)
def test_mistakes_in_flags(evaluate, capsys, flags, message):
    evaluate(*flags, status=2)
    assert message in capsys.readouterr().err


def test_real_responses_are_transformers_greedy_ones(evaluate, tiny_model, family, tmp_path):
    folder, path = tiny_model(family), data_file(tmp_path / "data", ["1", "2"])
    evaluate("--data-path", path, "--max-response-length", "5", models=[folder])
    (journal,) = (tmp_path / "out").glob("*/test-*.jsonl")
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    records = [json.loads(line) for line in journal.read_text().splitlines()]
    assert len(records) == 2
    placeholders = list(find_model(folder).banned_ids)
    for record in records:
        image = load_image(path.parent / f"{record['row']}.png")
        turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which digit?"}]}]
        text = processor.apply_chat_template(turn, add_generation_prompt=True, enable_thinking=False)
        inputs = processor(text=[text], images=[[image]], return_tensors="pt")
        with torch.no_grad():
            expected = model.generate(
                **inputs, max_new_tokens=5, do_sample=False, suppress_tokens=placeholders
            )
        assert record["response_ids"] == expected[0, inputs["input_ids"].shape[1] :].tolist()


class JudgeHandler(BaseHTTPRequestHandler):
    """Accepts two responses and is unsure of all others. It notes each request on its server."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        case = json.loads(body["messages"][-1]["content"])
        response = case["response"]
        self.server.references.append(case["reference"])
        self.server.asked.append(response)

        allowed = self.path == "/v1/chat/completions" and self.headers["Authorization"] == "Bearer key"
        self.send_response(self.server.failures.pop(response, 200) if allowed else 401)
        self.end_headers()
        verdict = {"two": "Yes", "A lorry.": "**Yes.**"}.get(response, "Hard to say.")
        completion = {"choices": [{"message": {"content": verdict}}]}
        self.wfile.write(json.dumps(completion).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def judge(monkeypatch):
    """A judge's server on this machine. Its `flags` point `opdv eval` at it."""
    monkeypatch.setenv("JUDGE_API_KEY", "key")
    monkeypatch.setattr("megatron_opdv.evaluation.judge.PAUSES", (0,))
    with ThreadingHTTPServer(("127.0.0.1", 0), JudgeHandler) as server:
        server.asked = []  # the response in each request
        server.references = []  # the reference answer in each request
        server.failures = {}  # for a response, the HTTP status that its next request gets
        server.flags = ["--judge-url", f"http://127.0.0.1:{server.server_port}/v1/", "--judge-model", "m"]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_judge_sees_what_the_rule_leaves_open_and_each_once(evaluate, engine, copies, judge, tmp_path):
    engine.responses, judge.failures = ["A or C", *SCRIPT["zoombench"][1:]], {"A lorry.": 503}
    for _ in range(2):
        score = evaluate("--benchmark", copies["zoombench"], *judge.flags)[0]["scores"]["zoombench"]
        assert (score["right"], score["judged"], score["unread"]) == (3, 1, 2)
    assert lines_of(tmp_path / "out", "*/zoombench-????????.jsonl")[2]["correct"]  # "A lorry."
    assert sorted(judge.asked) == ["11 or 12", "A lorry.", "A lorry.", "A or C", "two", "two"]


def test_the_judge_reads_an_unread_choice_but_overrules_no_letter_and_no_json(
    evaluate, engine, judge, tmp_path
):
    choice = {"problem": "Which?\nA. van\nB. truck", "answer": "B"}
    rows = [choice, choice, {"problem": "As JSON?", "answer": {"kind": "truck"}}]
    (tmp_path / "a.png").write_bytes(png(0))
    path = tmp_path / "mixed.jsonl"
    path.write_text("".join(json.dumps(row | {"images": ["a.png"]}) + "\n" for row in rows))
    engine.responses = ["A lorry.", "A", '{"kind": "truck"']
    score = evaluate("--data-path", path, *judge.flags)[0]["scores"]["mixed"]
    assert (score["right"], score["judged"], score["unread"]) == (1, 1, 0)
    assert judge.asked == ["two", "A lorry."] and judge.references[-1] == "B. truck"
    assert {line["scoring_rule"] for line in lines_of(tmp_path / "out", "*/mixed-????????.jsonl")} == {2}


def test_a_judge_that_fails_stops_the_run_and_scores_nothing(
    evaluate, engine, copies, judge, monkeypatch, capsys
):
    engine.responses, judge.failures = list(SCRIPT["zoombench"]), {"A lorry.": 400}
    evaluate("--benchmark", copies["zoombench"], *judge.flags, status=1)
    monkeypatch.delenv("JUDGE_API_KEY")
    evaluate("--benchmark", copies["vstar"], *judge.flags, status=2)
    assert "answered 401" in capsys.readouterr().err and len(engine.prompts) == 5


def test_verdicts():
    replies = ["Yes", "no.", "<think>No?</think> Yes", "The answer is no", "Yes and no", "I have no idea", ""]
    assert list(map(read_verdict, replies)) == [True, False, True, False, None, None, None]
