"""The engine against servers that misbehave."""

import json
import pickle
import time
import weakref
from email.utils import formatdate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_opdv.cli import main
from megatron_opdv.config.topics import ImageLimits
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.rollout.protocol import Request, Sampling, StaleWeights
from megatron_opdv.rollout.vllm import servers
from megatron_opdv.rollout.vllm.push import buckets
from tests.rollout.fake_server import CHAT
from tests.rollout.samples import question, write_rows
from tests.rollout.vllm.clients import assert_draws, connect

WEIGHTS = {"model.embed_tokens.weight": torch.rand(4, 3), "model.norm.weight": torch.rand(5, 2).T}


def check(engine, server, max_length=None):
    engine.check(server.prompts.build(question()), max_length)


def first_choice_with(**changes):
    """Return a fault that changes these fields of a reply's first response."""
    return lambda reply: reply["choices"][0].update(changes)


ONE_LOGPROB = {"content": [{"logprob": -1.0}]}
FAULTS = {
    "500": (500, "answered 500"),
    "429": (429, "answered 429"),
    "nested deep": (b"[" * 200_000, "JSON object"),
    "cut off": ("cut", "broke off"),
    "too few responses": (lambda reply: reply["choices"].pop(), "1 responses instead of 2"),
    "no ids": (first_choice_with(token_ids=None), "without token ids"),
    "empty": (first_choice_with(token_ids=[], logprobs={"content": []}), "0 tokens"),
    "too few logprobs": (first_choice_with(logprobs=ONE_LOGPROB), "2 tokens, 1 log-prob"),
    "aborted": (first_choice_with(finish_reason="abort"), "abort"),
    "early limit": (
        first_choice_with(token_ids=[3], logprobs=ONE_LOGPROB, finish_reason="length"),
        "--max-model-len",
    ),
    "unknown id": (first_choice_with(token_ids=[10**6], logprobs=ONE_LOGPROB), "outside the vocabulary"),
    "nan": (first_choice_with(logprobs={"content": [{"logprob": float("nan")}] * 2}), "not finite"),
}


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
def test_a_transient_fault_is_retried_and_a_lasting_one_named(fake_server, fault, message):
    server = fake_server()
    engine = connect(server, retries=2)
    server.faults[CHAT] = [fault] * 2
    assert_draws(engine, server)
    server.faults[CHAT] = [fault] * 3
    with pytest.raises(RunError, match=f"{server.url}.*{message}.*tried 3 times"):
        assert_draws(engine, server)


def test_a_dying_server_uses_up_no_retries(fake_server):
    server = fake_server()
    server.faults[CHAT], server.faults["/health"] = [500], [503] * 3
    assert_draws(connect(server, retries=1), server)
    assert len(server.bodies("/health")) == 4


def test_a_hang_ends(fake_server):
    server = fake_server()
    server.faults[CHAT] = ["hang"]
    assert_draws(connect(server, timeout=2), server)
    server.faults[CHAT] = ["hang"]
    with pytest.raises(RunError, match="--rollout-timeout"):
        assert_draws(connect(server, timeout=0.2, retries=0), server)


def test_a_refusal_is_not_retried_and_cancels_the_rest(fake_server):
    server = fake_server()
    server.faults[CHAT] = ["hang", 400]
    with pytest.raises(RunError, match="400") as caught:
        assert_draws(connect(server), server, count=2)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # as it travels to other ranks
    assert len(server.bodies(CHAT)) == 2


def test_load_is_even_and_bounded(fake_server):
    servers = [fake_server() for _ in range(3)]
    for server in servers:
        server.delay = 0.2
    assert_draws(connect(*servers), servers[0], count=6)
    assert [len(server.bodies(CHAT)) for server in servers] == [2, 2, 2]
    assert_draws(connect(servers[0], concurrency=2), servers[0], count=6)
    assert servers[0].most_busy == 2


def test_a_lost_server_leaves_its_requests_to_the_others_but_fails_the_push(fake_server, tmp_path):
    good, lost = fake_server(), fake_server()
    engine = connect(good, lost, folder=tmp_path, wait=0.2)
    engine.update_weights(WEIGHTS.items(), 0)
    lost.stop()
    assert_draws(engine, good, count=4)
    with pytest.raises(RunError, match=f"cannot connect to {lost.url}.*--rollout-wait"):
        engine.update_weights(WEIGHTS.items(), 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("who", ["the pusher", "another rank"])
@pytest.mark.parametrize("unseen", [False, True])
def test_a_restart_in_mid_request_is_noticed(fake_server, tmp_path, who, unseen):
    server = fake_server()
    pusher = connect(server, folder=tmp_path)
    engine = pusher if who == "the pusher" else connect(server, folder=tmp_path)
    pusher.update_weights(WEIGHTS.items(), 7)
    server.faults[CHAT] = [(lambda _: setattr(server, "stamp", "default")) if unseen else "restart"]
    with pytest.raises(StaleWeights, match=server.url):
        assert_draws(engine, server)
    pusher.update_weights(WEIGHTS.items(), 7)
    assert_draws(engine, server)


@pytest.mark.parametrize("path", ["/collective_rpc", "/reset_prefix_cache", "/reset_encoder_cache"])
def test_a_push_survives_a_restart_and_half_a_push_is_never_sampled(fake_server, tmp_path, path):
    server = fake_server()
    engine, other = connect(server, folder=tmp_path, retries=1), connect(server, folder=tmp_path)
    server.faults[path] = ["restart"]
    engine.update_weights(WEIGHTS.items(), 0)
    assert len(server.bodies("/collective_rpc")) == 2
    assert_draws(other, server)
    server.faults[path] = [500, 500]
    with pytest.raises(RunError, match=path):
        engine.update_weights(WEIGHTS.items(), 1)
    with pytest.raises(StaleWeights):
        assert_draws(other, server)
    asked = len(server.bodies(CHAT))
    check(other, server)
    assert other.needs_frozen and len(server.bodies(CHAT)) == asked


def test_a_prefix_cache_that_stays_fails_the_push(fake_server, tmp_path):
    server = fake_server()
    server.faults["/reset_prefix_cache"] = [lambda reply: reply.update(success=False)]
    with pytest.raises(RunError, match="prefix cache"):
        connect(server, folder=tmp_path, retries=0).update_weights(WEIGHTS.items(), 0)


def test_files_hold_the_weights_and_the_tied_head(fake_server, tmp_path):
    server = fake_server()
    connect(server, folder=tmp_path, bucket_mb=100 / 2**20).update_weights(WEIGHTS.items(), 0)
    assert [len(file) for file in server.files] == [2, 1]
    expected = WEIGHTS | {"lm_head.weight": WEIGHTS["model.embed_tokens.weight"]}
    torch.testing.assert_close(server.files[0] | server.files[1], expected, rtol=0, atol=0)


def test_a_folder_that_cannot_be_written_is_named(fake_server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="--weight-push-dir"):
        connect(fake_server(), folder=tmp_path / "file").update_weights(WEIGHTS.items(), 0)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), max_size=20), st.integers(1, 60))
def test_buckets_keep_order_and_never_hold_much(sizes, limit):
    storages, seen = [], []

    def weights():
        for index, size in enumerate(sizes):
            held = sum(storage().nbytes() for storage in storages if storage() is not None)
            assert held <= max(limit, *sizes)
            tensor = torch.zeros(size, dtype=torch.uint8)
            storages.append(weakref.ref(tensor.untyped_storage()))
            yield index, tensor

    for bucket in buckets(weights(), limit):
        seen += [index for index, _ in bucket]
    assert seen == list(range(len(sizes)))


def test_two_runs_cannot_share_a_server(fake_server, tmp_path):
    server = fake_server()
    earlier, later = connect(server, folder=tmp_path), connect(server, folder=tmp_path)
    check(earlier, server)
    assert not earlier.needs_frozen
    earlier.update_weights(WEIGHTS.items(), 0)
    check(later, server)
    assert later.needs_frozen
    later.update_weights(WEIGHTS.items(), 0)
    assert not later.needs_frozen
    with pytest.raises(RunError, match="another run"):
        assert_draws(earlier, server)
    with pytest.raises(UserError, match="weights that a training run pushed"):
        check(connect(server), server)
    check(connect(server, push="off"), server)


def test_the_key_is_sent_and_never_shown(fake_server, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2\n")
    server = fake_server()
    server.faults[CHAT] = [500, 400]
    with pytest.raises(RunError, match="scripted") as caught:
        assert_draws(connect(server), server)
    assert server.keys == {"Bearer hunter2"}
    assert "scripted" in caplog.text
    assert "hunter2" not in caplog.text + str(caught.value)


def model_config_with(**changes):
    """Return a fault that changes these model settings in the reply of /server_info."""
    return lambda reply: reply["vllm_config"]["model_config"].update(changes)


@pytest.mark.parametrize(
    ("path", "fault", "fix"),
    [
        ("/v1/models", 401, "VLLM_API_KEY"),
        ("/v1/models", lambda reply: reply["data"][0].update(root="a/b"), "holds a/b, not"),
        ("/v1/models", lambda reply: reply["data"][0].update(max_model_len=99), "--max-model-len 100"),
        ("/weight_info", 404, "VLLM_SERVER_DEV_MODE=1"),
        (
            "/server_info",
            model_config_with(logprobs_mode="processed_logprobs"),
            "--logprobs-mode raw_logprobs",
        ),
        ("/server_info", model_config_with(quantization="fp8"), "--quantization"),
        ("/server_info", lambda reply: reply["vllm_env"].update(VLLM_RELOAD_MODE="direct"), "=layerwise"),
        (CHAT, lambda reply: reply["prompt_token_ids"].insert(0, 5), "from token 0.*chat template"),
    ],
)
def test_an_unfit_server_is_refused_with_the_fix(fake_server, tmp_path, path, fault, fix):
    server = fake_server()
    server.faults[path] = [fault]
    with pytest.raises(UserError, match=fix) as caught:
        check(connect(server, folder=tmp_path), server, max_length=100)
    assert caught.value.exit_status == 2


def test_the_cause_of_another_prompt_is_named(fake_server):
    server = fake_server()
    engine, prompt = connect(server), server.prompts.build(question())
    server.prompts = load_prompt_builder(server.model.folder, ImageLimits(max_pixels=1024))
    with pytest.raises(UserError, match=r"makes 12 image tokens and we make 54.*resizes"):
        engine.check(prompt)
    server.prompts = load_prompt_builder(server.model.folder)
    server.prompts.template_kwargs = {}
    with pytest.raises(RunError, match=r"row 9.*thinking template"):
        engine.generate([Request(prompt, 0, row=9)], Sampling(1, 2))


def test_the_same_shape_with_other_weights_is_another_model(fake_server, tiny_model):
    server = fake_server()
    engine = connect(server)
    server.model = find_model(tiny_model("qwen3_5"))
    with pytest.raises(UserError, match="holds"):
        check(engine, server)


def test_a_wrong_address_fails_at_once_and_missing_extras_do_not(fake_server, tmp_path):
    server = fake_server()
    server.faults["/server_info"] = [500]
    check(connect(server, folder=tmp_path, retries=0), server)
    server.faults["/weight_info"] = [404]
    check(connect(server), server)
    with pytest.raises(UserError, match="no NCCL transfer engine"):
        check(connect(server, folder=tmp_path, push="nccl"), server)
    server.stop()
    with pytest.raises(UserError, match="cannot connect"):
        check(connect(server), server)


def test_retries_span_half_a_minute_and_obey_retry_after(fake_server, monkeypatch):
    server, pauses = fake_server(), []

    async def note(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(servers, "FIRST_PAUSE", 0.25)
    monkeypatch.setattr(servers.asyncio, "sleep", note)
    later = formatdate(time.time() + 100, usegmt=True)
    server.faults[CHAT] = [500] * 3
    assert_draws(connect(server), server)
    server.faults[CHAT] = [(429, {"Retry-After": text}) for text in ("7", later, "9" * 30)]
    assert_draws(connect(server), server)
    assert pauses == [0.25, 2.5, 25, 7, pytest.approx(90, abs=10), 600]


@pytest.mark.parametrize(
    "info", [{"vllm_config": "text"}, {"vllm_config": {"model_config": [1]}}, {"vllm_env": 3}]
)
def test_server_info_of_another_shape_is_named(fake_server, tmp_path, info):
    server = fake_server()
    server.faults["/server_info"] = [lambda reply: reply.update(info)]
    with pytest.raises(UserError, match="/server_info gives"):
        check(connect(server, folder=tmp_path), server)


def test_an_evaluation_checks_every_length_before_its_first_question(fake_server, tmp_path, capsys):
    server, rows = fake_server(), write_rows(tmp_path / "data", 3)
    records = [json.loads(line) | {"answer": "7"} for line in rows.read_text().splitlines()]
    records[2]["problem"] += "x" * 9000
    rows.write_text("\n".join(map(json.dumps, records)))
    flags = "--hf-model", server.model.folder, "--data-path", rows, "--output", tmp_path / "eval"
    assert main(["eval", *map(str, flags), "--rollout-url", server.url, "--rollout-concurrency=1"]) == 2
    assert "takes 9216 tokens. Start it with --max-model-len 10" in capsys.readouterr().err
    assert not server.bodies(CHAT)
