"""From a command line to settings."""

from megatron_opdv.config.parser import parse_settings

__all__ = ["parse_settings"]
