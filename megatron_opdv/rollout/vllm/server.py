"""One HTTP request to one vLLM server, and the kinds of error that it can end in."""

import asyncio
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from megatron_opdv.config.servers import API_KEY_VARIABLE
from megatron_opdv.errors import RunError
from megatron_opdv.storage import parse_object

_ERROR_CHARACTERS_SHOWN = 600


class CallError(RunError):
    """A request to a server failed.

    Attributes:
        status: The reply's HTTP status, or 0 if there was none.
        retry_after: The seconds that the server asked us to wait.
    """

    def __init__(self, message: str, status: int = 0, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class TransientError(CallError):
    """A failure that another try may not meet."""


class Unreachable(TransientError):
    """The server is down, as while it restarts."""


class Refused(CallError):
    """The server understood the request and will never serve it."""


@dataclass
class Server:
    """A server's address and connection, with the counts by which load is balanced.

    Attributes:
        url: Its base address.
        client: The connections of the present event loop.
        timeout: The seconds that one request may take.
        api_key: Sent with each request, unless it is empty.
        in_flight: The jobs that it is working on.
        assigned: The jobs that it has been given in all.
        avoid_until: After a failure, other servers are preferred until this `time.monotonic()`.
    """

    url: str
    client: httpx.AsyncClient
    timeout: float
    api_key: str
    in_flight: int = 0
    assigned: int = 0
    avoid_until: float = 0.0

    async def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Like `send`, but parse the reply, which must be empty or a JSON object."""
        reply = await self.send(path, body)
        content = parse_object(reply or b"{}")
        if content is None:
            raise TransientError(f"{self._endpoint(path)} did not answer with a JSON object")
        return content

    async def send(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """GET the path, or POST the body to it as JSON, once. Return the reply's content.

        Raises:
            TransientError: No whole reply came, or its status (5xx, 408 or 429) is worth a retry.
            Refused: It has any other status of failure.
        """
        endpoint = self._endpoint(path)
        method = "GET" if body is None else "POST"
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else None
        try:
            async with asyncio.timeout(self.timeout):
                reply = await self.client.request(method, self.url + path, json=body, headers=headers)
        except TimeoutError:
            message = f"{endpoint} gave no answer in {self.timeout:g} s (--rollout-timeout)"
            raise TransientError(message) from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unreachable(f"cannot connect to {self.url} ({error or 'timed out'})") from None
        except httpx.RequestError as error:
            raise TransientError(f"{endpoint} broke off its answer ({type(error).__name__})") from None
        if not reply.is_success:
            raise self._status_error(reply, endpoint)
        return reply.content

    async def require_health(self) -> None:
        """Raise Unreachable if the server is down, or its engine has died.

        Such a server answers with errors for a while before it exits, and those must use up no retries.
        """
        try:
            await self.call("/health")
        except CallError as error:
            if isinstance(error, Unreachable) or error.status == 503:
                raise Unreachable(str(error)) from None

    def _endpoint(self, path: str) -> str:
        """Return the address of `path` without its query, for messages."""
        return self.url + path.partition("?")[0]

    def _status_error(self, reply: httpx.Response, endpoint: str) -> CallError:
        """Return the error for a reply that is no success. Its message never shows the API key."""
        status = reply.status_code
        if status in (401, 403):
            return Refused(
                f"{endpoint} answered {status}: set {API_KEY_VARIABLE} to the server's key", status
            )
        text = reply.text
        if self.api_key:
            text = text.replace(self.api_key, "***")
        one_line = " ".join(text.split())
        message = f"{endpoint} answered {status}: {one_line[:_ERROR_CHARACTERS_SHOWN]}"
        if status >= 500 or status in (408, 429):
            return TransientError(message, status, _retry_after(reply))
        return Refused(message, status)


def _retry_after(reply: httpx.Response) -> float:
    """Return the seconds that the Retry-After header asks for, as a number or as a date; otherwise 0."""
    text = reply.headers.get("Retry-After", "").strip()[:40]
    if text.isdecimal():
        return int(text)
    try:
        return parsedate_to_datetime(text).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0.0
