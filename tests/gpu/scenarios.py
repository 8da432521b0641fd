"""What test_sampler.py does on the fake GPU. Each function returns what it saw."""

import gc
import logging
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import chain
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

from megatron_opdv.config.layout import Layout
from megatron_opdv.config.parser import parse_settings
from megatron_opdv.data.types import View
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import OpdvError
from megatron_opdv.evaluation.loading import embedded_engine
from megatron_opdv.models import self_check
from megatron_opdv.models.hub import find_model, load_prompt_builder
from megatron_opdv.models.kernel_errors import AttentionShape
from megatron_opdv.models.kernels import flash4_attention
from megatron_opdv.models.kernels.choice import chosen
from megatron_opdv.rollout.embedded import engine as embedded
from megatron_opdv.rollout.embedded import scheduler
from megatron_opdv.rollout.embedded.graphs import Graphs
from megatron_opdv.rollout.embedded.runner import Runner
from megatron_opdv.rollout.protocol import Request, Sampling
from megatron_opdv.training.planning.plan import plan_run
from tests.gpu import cuda_only, stand_ins
from tests.gpu.fake_graph import tensors_in

aten = torch.ops.aten
SAMPLING = Sampling(n=3, max_tokens=20)


@contextmanager
def collected_warnings():
    """Keep our warnings out of the log, and yield a list that holds them once the block has ended."""
    messages = []
    handler = BufferingHandler(capacity=100)
    logger = logging.getLogger("megatron_opdv")
    with mock.patch.multiple(logger, handlers=[handler], propagate=False):
        yield messages
    messages += [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]


def start(folder, check=True):
    """Return a bf16 engine for the model in `folder`, and three requests.

    It has so many end tokens that responses end at different lengths. Without `check`, the start-up check
    of the kernels is skipped.
    """
    source = find_model(folder)
    vars(source)["end_ids"] = tuple(range(15))
    picture = Image.radial_gradient("L").resize((50, 37)).convert("RGB")
    views = (
        View("<image>What is this?", (picture,)),
        View("No image."),
        View("<image>?", (picture.rotate(9),)),
    )
    builder = load_prompt_builder(Path(folder))
    requests = [Request(builder.build(view), seed, row=0) for seed, view in enumerate(views)]
    with mock.patch.object(embedded, "check_kernels", embedded.check_kernels if check else mock.Mock()):
        return embedded.load_engine(source, bf16=True), requests


def drawn(groups):
    """Return the token ids and log-probabilities of every response of `groups`, in one list."""
    responses = chain.from_iterable(groups)
    return [[response.token_ids, response.logprobs] for response in responses]


def without_graphs(engine, requests):
    """Sample with plain passes. Ended responses stay in the batch, as in a graph, so products round alike."""
    with mock.patch.multiple(engine, graphs=Graphs(enabled=False), _should_shrink=lambda *_: False):
        return drawn(engine.generate(requests, SAMPLING))


def decoding(gpu, folder):
    """Sample with plain passes, with a graph, and with a cache that must grow; and trace single passes."""
    engine, requests = start(folder)
    results = {"passes": _traced_passes(gpu, engine, requests)}
    results["plain"] = without_graphs(engine, requests)
    engine.generate(requests[:1], replace(SAMPLING, max_tokens=1))  # which checks the graphs

    gc.collect()
    gc.disable()  # so that memory which only a reference cycle holds is seen
    allocated = gpu.allocated
    captures = engine.graphs.captures
    gpu.calls.clear()
    results["graphed"] = drawn(engine.generate(requests, SAMPLING))
    results["captures"] = engine.graphs.captures - captures
    results["replays"] = gpu.calls["graph"]
    results["bytes_left"] = gpu.allocated - allocated
    gc.enable()

    with mock.patch.object(scheduler, "FIRST_CAPACITY", 6):
        results["grown"] = drawn(engine.generate(requests, SAMPLING))
    return results


@torch.no_grad()
def _traced_passes(gpu, engine, requests):
    """The launches of the second to the fourth decoding pass, and each one's traffic with the host."""
    passes = []
    with engine.model.evaluating(), closing(engine._start(requests, SAMPLING, Graphs(False))) as runner:
        runner.keep(runner.responses, capacity=8)
        runner.step()
        for _ in range(3):
            for counter in gpu.read_backs, gpu.uploads, gpu.uploaded_bytes:
                counter.clear()
            gpu.trace = []
            runner.step()
            traffic = gpu.read_backs + gpu.uploads + gpu.uploaded_bytes
            passes.append({"launches": _described(gpu.trace), "traffic": dict(traffic)})
            gpu.trace = None
    return passes


def _described(trace):
    """Each launch as text. A tensor is named by the launch that made it, or else by its address."""
    makers = {}  # the launch that made each storage, by its address
    lines = []

    def describe(value):
        if not isinstance(value, torch.Tensor):
            return value
        address = value.untyped_storage().data_ptr()
        return makers.get(address, address), value.storage_offset(), value.shape, value.stride()

    for index, (name, arguments, results) in enumerate(trace):
        lines.append(f"{name} {[describe(value) for value in tree_leaves(arguments)]}")
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(arguments)}
        for tensor in tensors_in(results):
            address = tensor.untyped_storage().data_ptr()
            if address not in given:
                makers[address] = f"launch {index}"
    return lines


def faulty_graph(gpu, folder, fault):
    """Sample with a decoding pass that no graph can replay, and again with plain passes.

    The `fault` "host number" uses a number from the host, which a graph would keep. Any other reads a tensor
    back, which a capture refuses.
    """
    engine, requests = start(folder, check=False)
    run_pass = Runner.run_pass

    def faulty_pass(runner):
        if fault == "host number":
            runner._positions += runner.length
        else:
            runner._ended.tolist()
        run_pass(runner)

    with mock.patch.object(Runner, "run_pass", faulty_pass), collected_warnings() as warnings:
        engine._should_shrink = lambda *_: False
        groups = engine.generate(requests, SAMPLING)
        plain = without_graphs(engine, requests)
    return {"warnings": warnings, "drawn": drawn(groups), "plain": plain}


def attention_choice(gpu, flash4, cudnn):
    """Choose the attention kernel, where `flash4` and `cudnn` are each "absent", "right" or "wrong"."""

    def wrong_cudnn(q, *rest):
        return cuda_only.cudnn(2 * q, *rest)

    interface = stand_ins.flash4_interface(gpu, scale=2.0 if flash4 == "wrong" else 1.0)
    kernels = {aten._scaled_dot_product_cudnn_attention.default: wrong_cudnn} if cudnn == "wrong" else {}
    with (
        mock.patch.object(flash4_attention, "is_available", lambda device: flash4 != "absent"),
        mock.patch.dict(sys.modules, {"flash_attn.cute.interface": interface}),
        mock.patch.dict(cuda_only.CUDA_ONLY, kernels),
        mock.patch.dict(chosen.attention),
        collected_warnings() as warnings,
    ):
        shapes = [AttentionShape(16, 2, causal=True), AttentionShape(16, 1, causal=False)]
        choice = self_check.choose_attention(shapes, torch.bfloat16, _device())
    return {"choice": choice, "warnings": warnings}


def decoding_kernel_that_ignores_lengths(gpu, folder):
    """Decode greedily with a right FlashAttention, and then with one that reads each cache to its end."""

    def flash(*arguments, seqused_k=None):
        return cuda_only.flash(*arguments)

    right = drawn(_generate_greedily(*start(folder)))
    with (
        mock.patch.dict(cuda_only.CUDA_ONLY, {aten._flash_attention_forward.default: flash}),
        collected_warnings() as warnings,
    ):
        fallen_back = drawn(_generate_greedily(*start(folder)))
    return {"warnings": warnings, "drawn": fallen_back, "right": right}


def old_card(gpu, folder, rows, run):
    """On a card older than Ampere, return the type in which evaluation runs, and the answer to --bf16."""
    with mock.patch.object(torch.cuda, "get_device_capability", lambda device=None: (7, 5)):
        engine = embedded_engine(find_model(folder))
        return {
            "dtype": str(engine.model.head_weight.dtype),
            "refusal": refusal(gpu, folder, rows, run, "--bf16"),
        }


def refusal(gpu, folder, rows, run, *flags):
    """Plan a run with `flags`, and return the message with which it is refused, or "" if it is not."""
    settings = parse_settings([f"--hf-model={folder}", f"--data-path={rows}", f"--save={run}", *flags])
    try:
        plan_run(settings, mock.Mock())
    except OpdvError as error:
        return str(error)
    return ""


def doctors_kernels(gpu):
    """Return the findings of the doctor's checks of kernels, without their timings."""
    from megatron_opdv.doctor import kernels

    with mock.patch.object(kernels, "_attention_speed", lambda device: ""), mock.patch.dict("os.environ"):
        return [*kernels.attention(), *kernels.others()]


def _generate_greedily(engine, requests):
    return engine.generate(requests, Sampling(n=1, max_tokens=6, temperature=0))


def _device():
    return World(Layout(), timedelta(minutes=1)).device
