"""The named choices of --method, --reward and the views, which the package and plug-ins register."""

import importlib
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_opdv.config.flags import dashed
from megatron_opdv.errors import UserError

# For each flag, its choices by name. `methods` and `data.views` fill these in, and give them their types.
CHOICES: dict[str, dict[str, Any]] = {
    "method": {},
    "reward": {},
    "positive_view": {},
    "negative_view": {},
}


def load_choices(plugins: Iterable[Path]) -> None:
    """Register the built-in methods, views and rewards, and then run the user's --plugin files.

    The built-in ones load as a plug-in does, by name, since they depend on the settings. They load no torch.
    """
    importlib.import_module("megatron_opdv.methods")
    for path in plugins:
        if not path.is_file():
            raise UserError(f"--plugin: {path} is not a file.")
        runpy.run_path(str(path))


def require_known_choices(given: Mapping[str, Any]) -> None:
    """Raise UserError if a flag in `given` names a method, view or reward that is not registered."""
    for name, known in CHOICES.items():
        if name in given and given[name] not in known:
            choices = ", ".join(sorted(known))
            raise UserError(f"{dashed(name)} {given[name]} is unknown. Choose from {choices}.")
