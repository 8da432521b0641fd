"""Flags in a YAML file: reading one for --config, and writing a run's own."""

import argparse
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from megatron_opdv.errors import UserError

MAX_BYTES = 2**20
_SWITCH = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_PATHS = {
    "hf_model",
    "teacher_hf_model",
    "data_path",
    "valid_data_path",
    "save",
    "load",
    "tensorboard_dir",
    "wandb_save_dir",
}


def read_words(path: Path, actions: Mapping[str, argparse.Action]) -> Iterator[tuple[str, str, list[str]]]:
    """For each key, its place, its flag, and the words of a command line that mean the same."""
    seen = set()
    for key, node in _mapping(path):
        where = f"{path}, line {key.start_mark.line + 1}"
        name = "--" + str(key.value).strip().lstrip("-").replace("_", "-")
        if name in seen or name in ("--config", "--help"):
            cause = "is given twice" if name in seen else "cannot stand in a file"
            raise UserError(f"{where}: {name[2:]} {cause}; remove it.")
        seen.add(name)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(each, yaml.ScalarNode) for each in (key, *items)):
            raise UserError(
                f"{where}: write one flag a line, as in `global-batch-size: 48`, with no sections."
            )
        values = [each.value for each in items if each.style or each.value not in ("", "~", "null")]
        if not values:
            continue
        if name in actions and actions[name].nargs == 0:
            if (on := _SWITCH.get(" ".join(values).lower())) is None:
                raise UserError(f"{where}: {name[2:]} is a switch; write true or false.")
            yield where, name, [name] * on
        else:
            yield where, name, [f"{name}={values[0]}"] if len(values) == 1 else [name, *values]


def as_yaml(given: Mapping[str, Any]) -> str:
    """The flags of a run, with absolute paths, so that they mean the same from any folder."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [plain(name, each) for each in value]
        if isinstance(value, Path) or (name in _PATHS and _is_path(name, value)):
            return str(Path(value).expanduser().absolute())
        return value

    flags = {name.replace("_", "-"): plain(name, value) for name, value in given.items() if name != "config"}
    return yaml.safe_dump(flags, allow_unicode=True, width=MAX_BYTES)


def _is_path(name: str, text: str) -> bool:
    """Not a hub name, nor a weight."""
    if name.endswith(("hf_model", "data_path")):
        return os.path.lexists(os.path.expanduser(text)) or any(map(text.__contains__, "*?["))  # noqa: PTH111
    return True


def _mapping(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(
                f"--config: {path} is over 1 MiB, too large for a list of flags; check what it is."
            )
        # This loader builds nothing, and leaves each value as text for the flag's own parser.
        root = yaml.compose(content, yaml.BaseLoader)
    except OSError as error:
        raise UserError(f"--config: {path} cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(
            f"--config: {path} is not YAML in UTF-8 ({' '.join(str(error).split())}); correct it."
        ) from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config: {path} must have one flag a line, as in `global-batch-size: 48`.")
    return root.value if root else []
