"""The flags that say how to reach vLLM servers. Imports no torch."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from megatron_opdv.errors import RunError, UserError

API_KEY_VARIABLE = "VLLM_API_KEY"  # the one that vLLM itself reads


class StaleWeights(RunError):
    """A server lacks the latest push, as after a restart. Push again, then repeat the call."""


@dataclass(frozen=True)
class ServerOptions:
    urls: tuple[str, ...]
    timeout: float = 600.0
    retries: int = 3
    wait: float = 600.0
    concurrency: int = 64
    push: str = "auto"
    push_dir: Path | None = None
    bucket_mb: float = 512.0

    @property
    def longest_wait(self) -> float:
        """About the most seconds that one request can take. Collectives that wait on it must allow more."""
        return (self.timeout + self.wait) * (self.retries + 1)


# field: flag, type, placeholder, help
_FLAGS = {
    "timeout": ("--rollout-timeout", float, "SECONDS", "limit on one request"),
    "retries": ("--rollout-retries", int, "N", "further tries after a failed request"),
    "wait": ("--rollout-wait", float, "SECONDS", "how long a lost server may take to come back"),
    "concurrency": ("--rollout-concurrency", int, "N", "requests in flight, for each server"),
    "push": ("--weight-push", str, "{auto,nccl,disk,off}", "how new weights reach the servers"),
    "push_dir": ("--weight-push-dir", Path, "DIR", "folder that the servers can read under the same path"),
    "bucket_mb": ("--weight-push-bucket-mb", float, "MB", "weights held at once during a push"),
}


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("vLLM servers")
    group.add_argument(
        "--rollout-url", nargs="+", action="extend", metavar="URL", help="servers; see `opdv serve`"
    )
    for field, (flag, kind, placeholder, text) in _FLAGS.items():
        default = getattr(ServerOptions, field)
        shown = "in the run folder" if default is None else default
        group.add_argument(flag, type=kind, metavar=placeholder, help=f"{text} (default: {shown})")


def server_options(args: argparse.Namespace) -> ServerOptions | None:
    """The options that `args` give, or None without --rollout-url."""
    values = {field: getattr(args, flag[2:].replace("-", "_")) for field, (flag, *_) in _FLAGS.items()}
    given = {field: value for field, value in values.items() if value is not None}
    if not args.rollout_url:
        if given:
            raise UserError(f"{_FLAGS[next(iter(given))][0]} has no effect without --rollout-url")
        return None

    for field, value in given.items():
        may_be_zero = field in ("retries", "wait")
        if isinstance(value, int | float) and not (0 < value < math.inf or (value == 0 and may_be_zero)):
            raise UserError(f"{_FLAGS[field][0]} must be {'0 or more' if may_be_zero else 'above 0'}")
    push = given.get("push", ServerOptions.push)
    unused = {"auto": (), "disk": (), "nccl": ("push_dir",), "off": ("push_dir", "bucket_mb")}
    if push not in unused:
        raise UserError(f"--weight-push must be one of {', '.join(unused)}, not {push!r}")
    for field in unused[push]:
        if field in given:
            raise UserError(f"{_FLAGS[field][0]} has no effect with --weight-push {push}")

    urls = [_base_url(url) for url in args.rollout_url]
    for url in urls:
        if urls.count(url) > 1:
            raise UserError(f"--rollout-url names {url} twice")
    return ServerOptions(tuple(urls), **given)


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
