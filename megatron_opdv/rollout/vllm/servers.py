"""Work on a set of vLLM servers: even load, retries, and waiting for one that is lost."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any

import httpx

from megatron_opdv.config.servers import API_KEY_VARIABLE, ServerOptions
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.rollout.vllm.server import Server, TransientError, Unreachable

log = logging.getLogger(__name__)

# The pause between two tries doubles from the first to the longest, in seconds.
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 8.0
# Where no other server can take a job that met an error, it backs off faster: for 0.25, 2.5 and 25 s.
_BACKOFF_FACTOR = 10
_LONGEST_BACKOFF = 60.0
_AVOID_SECONDS = 2 * LONGEST_PAUSE  # for which a server that failed is the last choice


class Servers:
    """A set of servers. Each `run` has its own event loop and connections, so any thread may call it."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self._tls = ssl.create_default_context()
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise UserError(f"{API_KEY_VARIABLE} holds characters that an HTTP header cannot carry")

    def run[T](self, work: Callable[[list[Server]], Awaitable[T]]) -> T:
        """Call the async function `work` with a `Server` for each address, wait, and return its result."""

        async def connect_and_work() -> T:
            async with httpx.AsyncClient(
                timeout=httpx.Timeout(None, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                verify=self._tls,
                trust_env=False,  # a cluster's web proxy cannot reach its nodes
            ) as client:
                timeout = self.options.timeout
                servers = [Server(url, client, timeout, self._api_key) for url in self.options.urls]
                return await work(servers)

        return asyncio.run(connect_and_work())

    def on_each[T](self, job: Callable[[Server], Awaitable[T]]) -> list[T]:
        """Do the job on every server at once, with retries. Return the results in the servers' order."""

        async def on_all(servers: list[Server]) -> list[T]:
            return await concurrently(self.retry([server], job) for server in servers)

        return self.run(on_all)

    async def retry[T](self, servers: Sequence[Server], job: Callable[[Server], Awaitable[T]]) -> T:
        """Do the job on the least busy of these servers, and try again after each TransientError.

        Raises:
            RunError: The job has used up --rollout-retries, or waited for --rollout-wait.
        """
        retries = _Retries(self.options)
        while True:
            server = _least_busy(servers)
            server.in_flight += 1
            server.assigned += 1
            try:
                # After an error, check the health first: a dead server then counts as unreachable, which
                # uses up no retries.
                if retries.errors:
                    await server.require_health()
                return await job(server)
            except TransientError as error:
                now = time.monotonic()
                has_alternative = any(other is not server and other.avoid_until <= now for other in servers)
                pause = retries.pause_after(error, now, has_alternative)
                if server.avoid_until < now:  # one line for all the requests that fail together
                    log.warning("%s; trying again", error)
                server.avoid_until = now + _AVOID_SECONDS
            finally:
                server.in_flight -= 1
            await asyncio.sleep(pause)


class _Retries:
    """The two limits on one job's failures: a count of errors, and a time for unreachable servers.

    Attributes:
        errors: The failures so far, other than those of an unreachable server.
    """

    def __init__(self, options: ServerOptions) -> None:
        self.errors = 0
        self._options = options
        self._unreachable_since: float | None = None  # the time of the first failed connection in a row
        self._next_pause = FIRST_PAUSE

    def pause_after(self, error: TransientError, now: float, has_alternative: bool) -> float:
        """Count a failure at the time `now`, and return the seconds to wait before the next try.

        Args:
            has_alternative: Whether another server, which has not failed lately, can take the job.

        Raises:
            RunError: A limit has been reached.
        """
        max_wait = self._options.wait
        pause = self._next_pause
        self._next_pause = min(2 * pause, LONGEST_PAUSE)

        if isinstance(error, Unreachable):
            if self._unreachable_since is None:
                self._unreachable_since = now
            if now - self._unreachable_since >= max_wait:
                raise RunError(f"{error}; waited {max_wait:g} s (--rollout-wait)") from None
            return pause

        self._unreachable_since = None
        self.errors += 1
        if self.errors > self._options.retries:
            raise RunError(f"{error}; tried {self.errors} times (--rollout-retries)") from None
        if has_alternative:
            return pause
        exponent = min(self.errors - 1, 9)  # so that the power cannot overflow
        backoff = min(FIRST_PAUSE * _BACKOFF_FACTOR**exponent, _LONGEST_BACKOFF)
        backoff = max(backoff, error.retry_after)
        return max(pause, min(backoff, max_wait))  # the check at a run's start has a `max_wait` of 0


def _least_busy(servers: Sequence[Server]) -> Server:
    """Prefer a server that has not failed lately, then the fewest jobs in flight, then the fewest in all."""
    now = time.monotonic()
    return min(servers, key=lambda server: (max(server.avoid_until, now), server.in_flight, server.assigned))


async def concurrently[T](jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all jobs at once, and return their results in order.

    The first error is raised. It cancels the other jobs, whereupon vLLM drops their requests.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
