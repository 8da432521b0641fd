"""From a command line to the settings of a run."""

from megatron_opdv.arguments.resolve import parse_settings

__all__ = ["parse_settings"]
