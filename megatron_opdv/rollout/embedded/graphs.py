"""Replays a decoding pass as a CUDA graph, so that a token takes one launch and not a thousand."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from megatron_opdv.errors import first_line
from megatron_opdv.models.vlm import VisionLanguageModel

log = logging.getLogger(__name__)

type Pass = Callable[[], None]


def obstacle_to_graphs(model: VisionLanguageModel) -> str | None:
    """Return why a decoding pass of this model cannot be captured, or None if it can."""
    if model.family.experts:
        return "the host must read how many tokens each expert gets"
    if model.dims.tensor.size() > 1 or model.dims.pipeline.size() > 1:
        return "tensor and pipeline ranks exchange tensors within a pass"
    return None


class Graphs:
    """An engine's use of CUDA graphs, which ends at the first fault.

    Attributes:
        enabled: Whether passes are captured.
        captures: How many have been so far.
    """

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.captures = 0

    def replaying(self, run_pass: Pass) -> Pass:
        """Return a function that does what `run_pass` does, by replaying a graph if that is enabled.

        `run_pass` must read and write the same tensors at every call.
        """
        return _GraphedPass(run_pass, self) if self.enabled else run_pass

    def give_up(self, reason: str) -> None:
        """Capture no more passes, and warn of it."""
        self.enabled = False
        log.warning("The sampler decodes without CUDA graphs, which is slower: %s.", reason)


class _GraphedPass:
    """The first call runs the pass, which compiles and uploads what it needs. The second captures it."""

    def __init__(self, run_pass: Pass, graphs: Graphs) -> None:
        self._run_pass = run_pass
        self._graphs = graphs
        self._is_warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        """Run the decoding pass: eagerly the first time, and from then on by replaying its CUDA graph.

        If the capture fails, or graphs have been turned off, it stays eager.
        """
        if not self._is_warm:
            with _on_capture_stream():  # so that cuBLAS's workspace for that stream is no part of a graph
                self._run_pass()
            self._is_warm = True
            return
        if self._graph is None and self._graphs.enabled:
            self._capture()
        if self._graph is None:
            self._run_pass()
        else:
            self._graph.replay()

    def _capture(self) -> None:
        """Record the pass as a graph, or give graphs up if that fails.

        A capture runs no kernel, so after one that fails the pass can still be run as it is.
        """
        # A graph has a memory pool of its own, and the allocator cannot free cached blocks for it meanwhile.
        # `torch.cuda.graph` does this too, but it would also drop the pinned memory that the loader reuses.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        try:
            with _on_capture_stream():
                graph.capture_begin(capture_error_mode="thread_local")  # the loader's threads go on
                try:
                    self._run_pass()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            self._graphs.give_up(f"a capture failed ({first_line(error)})")
            return
        self._graph = graph
        self._graphs.captures += 1


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def _on_capture_stream() -> Iterator[None]:
    """Run the block on a side stream, in order with the work around it.

    CUDA cannot capture a graph on the default stream.
    """
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)
