"""The flag that holds frozen weights in 4 bits, and what it needs of the other flags and of the machine."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec

from megatron_opdv.config.flags import Requirement, dashed, flag
from megatron_opdv.errors import UserError


@dataclass(frozen=True, kw_only=True)
class QuantisationSettings:
    """How the frozen weights of a run with adapters are stored."""

    load_in_4bit: bool = flag(
        False,
        "hold the frozen weights of the language model's blocks in 4 bits",
        fixed=True,
        requires=[Requirement(lambda settings: settings.has_adapters, "without --lora-rank")],
    )


def check_four_bit_flags(server_flags: Collection[str]) -> None:
    """Raise UserError if --load-in-4bit lacks its package, or if any `server_flags` came with it.

    The caller has seen that --load-in-4bit is set. `server_flags` names the given flags that ask for vLLM
    servers.
    """
    if server_flags:
        raise UserError(
            f"--load-in-4bit does not work with {dashed(min(server_flags))}: the servers would draw from "
            "unquantised weights, which are another model's. Remove either flag."
        )
    if not find_spec("bitsandbytes"):
        raise UserError("--load-in-4bit needs bitsandbytes: pip install bitsandbytes")
