"""HTTP to a set of vLLM servers: even load, time limits, retries, and waiting for one that is lost."""

import asyncio
import logging
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from megatron_opdv.config.servers import API_KEY_VARIABLE, ServerOptions
from megatron_opdv.errors import RunError, UserError
from megatron_opdv.storage import parse_object

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0  # seconds between tries to reach a server
_GROWTH, _LONGEST_REST = 10, 60.0  # so the pauses after errors are 0.25, 2.5 and 25 s


class CallError(RunError):
    def __init__(self, message: str, status: int = 0, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class PassingError(CallError):
    """A failure that another try may cure."""


class Unreachable(PassingError):
    """The server is down, as while it starts again."""


class Refused(CallError):
    """The server understood the request and will never serve it."""


@dataclass
class Server:
    url: str
    client: httpx.AsyncClient
    timeout: float
    key: str
    in_flight: int = 0
    taken: int = 0
    shunned_until: float = 0.0

    async def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """`send`, for a reply that must be a JSON object."""
        reply = await self.send(path, body)
        if (content := parse_object(reply or b"{}")) is None:
            raise PassingError(f"{self.url}{path.partition('?')[0]} did not answer with a JSON object")
        return content

    async def send(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """GET the path, or POST the body to it, once."""
        where = self.url + path.partition("?")[0]
        try:
            async with asyncio.timeout(self.timeout):
                reply = await self.client.request(
                    "GET" if body is None else "POST",
                    self.url + path,
                    json=body,
                    headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
                )
        except TimeoutError:
            raise PassingError(f"{where} gave no answer in {self.timeout:g} s (--rollout-timeout)") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unreachable(f"cannot connect to {self.url} ({error or 'timed out'})") from None
        except httpx.RequestError as error:
            raise PassingError(f"{where} broke off its answer ({type(error).__name__})") from None

        status = reply.status_code
        if status in (401, 403):
            raise Refused(f"{where} answered {status}: set {API_KEY_VARIABLE} to the server's key", status)
        if not reply.is_success:
            text = reply.text.replace(self.key, "***") if self.key else reply.text
            message = f"{where} answered {status}: {' '.join(text.split())[:600]}"
            passing = status >= 500 or status in (408, 429)
            raise PassingError(message, status, _retry_after(reply)) if passing else Refused(message, status)
        return reply.content

    async def require_health(self) -> None:
        """A server whose engine has died answers errors for a while before it exits. That is no new try."""
        try:
            await self.call("/health")
        except CallError as error:
            if isinstance(error, Unreachable) or error.status == 503:
                raise Unreachable(str(error)) from None


def _retry_after(reply: httpx.Response) -> float:
    """The seconds that the server asks us to wait; it gives them as a number or as a date."""
    text = reply.headers.get("Retry-After", "").strip()[:40]
    try:
        return int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0


class Servers:
    """Each `run` has an event loop and connections of its own, so any thread may call it."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self._tls = ssl.create_default_context()
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{API_KEY_VARIABLE} holds characters that an HTTP header cannot carry")

    def run[T](self, work: Callable[[list[Server]], Awaitable[T]]) -> T:
        async def session() -> T:
            async with httpx.AsyncClient(
                timeout=httpx.Timeout(None, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                verify=self._tls,
                trust_env=False,  # a cluster's web proxy cannot reach its nodes
            ) as client:
                return await work(
                    [Server(url, client, self.options.timeout, self._key) for url in self.options.urls]
                )

        return asyncio.run(session())

    def on_each[T](self, job: Callable[[Server], Awaitable[T]]) -> list[T]:
        """Do the job on every server at once, with retries."""
        return self.run(lambda servers: concurrently(self.retry([server], job) for server in servers))

    async def retry[T](self, servers: Sequence[Server], job: Callable[[Server], Awaitable[T]]) -> T:
        """Do the job on the least busy of these servers, again and again until it works or the limits end."""
        failures, pause, lost_at = 0, FIRST_PAUSE, None
        while True:
            now = time.monotonic()
            server = min(servers, key=lambda one: (max(one.shunned_until, now), one.in_flight, one.taken))
            rest = 0.0
            server.in_flight += 1
            server.taken += 1
            try:
                if failures:
                    await server.require_health()
                return await job(server)
            except PassingError as fault:
                now = time.monotonic()
                if isinstance(fault, Unreachable):
                    lost_at = lost_at or now
                    if now - lost_at >= self.options.wait:
                        raise RunError(f"{fault}; waited {self.options.wait:g} s (--rollout-wait)") from None
                else:
                    failures, lost_at = failures + 1, None
                    if failures > self.options.retries:
                        raise RunError(f"{fault}; tried {failures} times (--rollout-retries)") from None
                    # Wait longer only if no other server can take it. The check at the start never waits.
                    if self.options.wait and all(one is server or one.shunned_until > now for one in servers):
                        rest = min(FIRST_PAUSE * _GROWTH ** min(failures - 1, 9), _LONGEST_REST)
                        rest = min(max(rest, fault.retry_after), self.options.wait)
                if server.shunned_until < now:  # one line for all the requests that fail together
                    log.warning("%s; trying again", fault)
                server.shunned_until = now + 2 * LONGEST_PAUSE
            finally:
                server.in_flight -= 1
            await asyncio.sleep(max(pause, rest))
            pause = min(2 * pause, LONGEST_PAUSE)


async def concurrently[T](jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all at once. The first error cancels the rest, whereupon vLLM drops their requests."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
