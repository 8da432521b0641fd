"""The flags that say how to reach vLLM servers.

A "push" sends the student's new weights to the servers. A "colocated" server is one that the trainer starts
on its own GPUs.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from megatron_opdv.config.flags import (
    Requirement,
    add_flags,
    dashed,
    field_values,
    flag,
    flags_of,
    refuse_ineffective_flags,
)
from megatron_opdv.errors import UserError

API_KEY_VARIABLE = "VLLM_API_KEY"  # the one that vLLM itself reads
_PUSH_MODES = ("auto", "nccl", "disk", "off")
# Nothing restarts a lost colocated server, so the run waits only briefly before it saves and stops.
_COLOCATED_WAIT_SECONDS = 5.0

_PUSHES = Requirement(lambda options: options.push != "off", "with --weight-push off")
_PUSHES_BY_DISK = Requirement(
    lambda options: options.push not in ("nccl", "off"), "with --weight-push nccl or off"
)


@dataclass(frozen=True)
class ServerOptions:
    """The addresses of the vLLM servers, the limits on requests, and how new weights reach them."""

    urls: tuple[str, ...] = flag(help="servers; see `opdv serve`", name="rollout_url", metavar="URL")
    timeout: float = flag(600.0, "seconds that one request may take", name="rollout_timeout")
    retries: int = flag(3, "further tries after a failed request", name="rollout_retries", allow_zero=True)
    wait: float = flag(
        600.0, "seconds that a lost server may stay away", name="rollout_wait", allow_zero=True
    )
    concurrency: int = flag(64, "requests in flight, for each server", name="rollout_concurrency")
    push: str = flag("auto", f"how weights reach the servers: {', '.join(_PUSH_MODES)}", name="weight_push")
    push_dir: Path | None = flag(
        None,
        "a folder that the servers can read under the same path (default: in the run folder)",
        name="weight_push_dir",
        requires=[_PUSHES_BY_DISK],
    )
    bucket_mb: float = flag(
        512.0, "weights held at once during a push", name="weight_push_bucket_mb", requires=[_PUSHES]
    )

    @property
    def longest_wait(self) -> float:
        """About the most seconds that one request can take. Collectives that wait on it must allow more."""
        return (self.timeout + self.wait) * (self.retries + 1)


def add_server_arguments(parser: Any) -> None:
    """Add the flags of `ServerOptions` to an argparse parser, as a group."""
    group = parser.add_argument_group("vLLM servers")
    add_flags(group, flags_of(ServerOptions).values(), defaults=False)


def server_options(given: Mapping[str, Any]) -> ServerOptions | None:
    """Build validated server options from the flags that the user gave.

    Raises UserError for a bad or repeated address, an unknown --weight-push, or a flag that has no effect.

    Returns:
        None if no servers are used. With --colocate-rollouts, `urls` is empty until the servers start.
    """
    values = field_values(ServerOptions, given)
    if "colocate_rollouts" in given:
        values = _colocated_values(values)
    if not values:
        return None
    if "urls" not in values:
        first_flag = flags_of(ServerOptions)[next(iter(values))]
        raise UserError(f"{dashed(first_flag.name)} has no effect without --rollout-url")

    urls = tuple(_base_url(text) for text in values["urls"])
    for url in urls:
        if urls.count(url) > 1:
            raise UserError(f"--rollout-url names {url} twice")
    values["urls"] = urls
    options = ServerOptions(**values)
    if options.push not in _PUSH_MODES:
        raise UserError(f"--weight-push must be one of {', '.join(_PUSH_MODES)}, not {options.push!r}")
    refuse_ineffective_flags(options, given)
    return options


def _colocated_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the field values with the defaults of servers that share the trainer's GPUs.

    Their weights go by disk. Raises UserError for --rollout-url or --weight-push nccl.
    """
    if "urls" in values:
        raise UserError("--rollout-url does not go with --colocate-rollouts; remove one.")
    push = values.get("push", "auto")  # how new weights reach the servers
    if push == "nccl":
        raise UserError(
            "--weight-push nccl, which cannot share a GPU, does not go with --colocate-rollouts; remove one."
        )
    if push == "auto":
        push = "disk"
    return {"urls": (), "wait": _COLOCATED_WAIT_SECONDS, **values, "push": push}


def _base_url(text: str) -> str:
    """Normalise a server's address, which may lack its scheme, or end in a slash or /v1.

    Raises UserError if it has a password or a query, or is not one http or https address.
    """
    if "@" in text or "?" in text:  # not echoed, as it may hold a secret
        raise UserError(f"--rollout-url takes no password or query: put the key in {API_KEY_VARIABLE}")
    url = text.strip()
    if "://" not in url:
        url = f"http://{url}"
    if not _is_http_url(url):
        raise UserError(
            f"--rollout-url {text!r} is no address like http://node7:8000; give several as separate arguments"
        )
    parts = urlsplit(url)
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


def _is_http_url(url: str) -> bool:
    """Return whether `url` is a single http or https address with a host and a valid port."""
    if not url.isprintable() or any(character in url for character in ", #"):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # a port that is no number, or out of range
        return False
