"""The flags that say how to reach vLLM servers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from megatron_opdv.config.flags import add_flags, dashed, field_values, flag, flags_of, refuse_idle
from megatron_opdv.errors import UserError

API_KEY_VARIABLE = "VLLM_API_KEY"  # the one that vLLM itself reads
_PUSHES = "auto", "nccl", "disk", "off"


@dataclass(frozen=True)
class ServerOptions:
    urls: tuple[str, ...] = flag(help="servers; see `opdv serve`", name="rollout_url", metavar="URL")
    timeout: float = flag(600.0, "seconds that one request may take", name="rollout_timeout")
    retries: int = flag(3, "further tries after a failed request", name="rollout_retries", zero=True)
    wait: float = flag(600.0, "seconds that a lost server may stay away", name="rollout_wait", zero=True)
    concurrency: int = flag(64, "requests in flight, for each server", name="rollout_concurrency")
    push: str = flag("auto", f"how weights reach the servers: {', '.join(_PUSHES)}", name="weight_push")
    push_dir: Path | None = flag(
        None,
        "a folder that the servers can read under the same path (default: in the run folder)",
        name="weight_push_dir",
        needs=[(lambda s: s.push not in ("nccl", "off"), "with --weight-push nccl or off")],
    )
    bucket_mb: float = flag(
        512.0,
        "weights held at once during a push",
        name="weight_push_bucket_mb",
        needs=[(lambda s: s.push != "off", "with --weight-push off")],
    )

    @property
    def longest_wait(self) -> float:
        """About the most seconds that one request can take. Collectives that wait on it must allow more."""
        return (self.timeout + self.wait) * (self.retries + 1)


def add_server_arguments(parser: Any) -> None:
    add_flags(parser.add_argument_group("vLLM servers"), flags_of(ServerOptions).values(), defaults=False)


def server_options(given: Mapping[str, Any]) -> ServerOptions | None:
    """None without servers. Colocated ones have no addresses until they start."""
    values = field_values(ServerOptions, given)
    if "colocate_rollouts" in given:
        if "urls" in values or values.get("push") == "nccl":
            other = "--rollout-url" if "urls" in values else "--weight-push nccl, which cannot share a GPU,"
            raise UserError(f"{other} does not go with --colocate-rollouts; remove one.")
        # Nothing starts a lost one again, so the run had better save and stop.
        values = (
            {"urls": (), "wait": 5.0} | values | {"push": values.get("push", "disk").replace("auto", "disk")}
        )
    if "urls" not in values:
        for name in values:
            raise UserError(
                f"{dashed(flags_of(ServerOptions)[name].name)} has no effect without --rollout-url"
            )
        return None
    urls = values["urls"] = tuple(map(_base_url, values["urls"]))
    for url in urls:
        if urls.count(url) > 1:
            raise UserError(f"--rollout-url names {url} twice")
    options = ServerOptions(**values)
    if options.push not in _PUSHES:
        raise UserError(f"--weight-push must be one of {', '.join(_PUSHES)}, not {options.push!r}")
    refuse_idle(options, given)
    return options


def _base_url(text: str) -> str:
    """Accept a server's address as people write it: with or without a scheme, a last slash or /v1."""
    if "@" in text or "?" in text:  # not echoed, as it may hold a secret
        raise UserError(f"--rollout-url takes no password or query: put the key in {API_KEY_VARIABLE}")
    url = text.strip() if "://" in text else f"http://{text.strip()}"
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or any(mark in url for mark in ", #"):
        raise UserError(
            f"--rollout-url {text!r} is no address like http://node7:8000; give several as separate arguments"
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
