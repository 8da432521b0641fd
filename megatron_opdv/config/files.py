"""Flags in a YAML file: reading one for --config, and writing a run's own."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megatron_opdv.errors import UserError

MAX_BYTES = 2**20
_TRUE_WORDS = ("true", "yes", "on")
_FALSE_WORDS = ("false", "no", "off")
_NULL_WORDS = ("", "~", "null")
# Flags that are parsed as text, but hold a path.
_PATH_FLAGS = ("save", "load", "tensorboard_dir", "wandb_save_dir")
# Flags that hold a path, a hub name or a mixture's weight.
_PATH_OR_NAME_FLAGS = ("hf_model", "teacher_hf_model", "data_path", "valid_data_path")


class ConfigEntry(NamedTuple):
    """One key of a config file.

    Attributes:
        where: The file and line, for messages.
        flag: The key as a flag, such as `--train-iters`.
        words: The command-line words that mean the same. Empty for a switch that is turned off.
    """

    where: str
    flag: str
    words: list[str]


def read_entries(path: Path, switches: Collection[str]) -> Iterator[ConfigEntry]:
    """Yield the keys of a config file that have a value.

    Raises UserError, with the line, for a key that is repeated, for `config` or `help`, and for a nested
    value.

    Args:
        path: A YAML file with one flag a line.
        switches: The flags that take no value on the command line, with their dashes.
    """
    seen = set()
    for key, node in _read_mapping(path):
        where = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).strip().lstrip("-").replace("_", "-")
        if name in seen:
            raise UserError(f"{where}: {name} is given twice; remove it.")
        if name in ("config", "help"):
            raise UserError(f"{where}: {name} cannot stand in a file; remove it.")
        seen.add(name)

        flag = f"--{name}"
        values = _scalar_values(key, node, where)
        if not values:
            continue
        if flag in switches:
            yield ConfigEntry(where, flag, _switch_words(name, values, where))
        else:
            yield ConfigEntry(where, flag, flag_words(flag, values))


def flag_words(flag: str, values: list[str]) -> list[str]:
    """Spell a flag and its values as command-line words. A single value may start with a dash."""
    # After "=", argparse does not take a value that starts with a dash for another flag.
    if len(values) == 1:
        return [f"{flag}={values[0]}"]
    return [flag, *values]


def as_yaml(given: Mapping[str, Any]) -> str:
    """Write a run's flags as a config file, with absolute paths so that it works from any folder."""
    flags = {}
    for name, value in given.items():
        if name != "config":
            flags[name.replace("_", "-")] = _with_absolute_paths(name, value)
    return yaml.safe_dump(flags, allow_unicode=True, width=MAX_BYTES)


def _scalar_values(key: yaml.Node, node: yaml.Node, where: str) -> list[str]:
    """Return the text of a key's value, or of each item of its list, leaving out nulls."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in (key, *items)):
        raise UserError(f"{where}: write one flag a line, as in `global-batch-size: 48`, with no sections.")
    # A quoted value has a `style`, and is text even if it reads "null".
    return [item.value for item in items if item.style or item.value not in _NULL_WORDS]


def _switch_words(name: str, values: list[str], where: str) -> list[str]:
    """Turn a switch's YAML value into command-line words: the flag if it is true, and none if false."""
    text = " ".join(values).lower()
    if text in _TRUE_WORDS:
        return [f"--{name}"]
    if text in _FALSE_WORDS:
        return []
    raise UserError(f"{where}: {name} is a switch; write true or false.")


def _with_absolute_paths(name: str, value: Any) -> Any:
    """Return the value of the flag `name`, with each path in it made absolute."""
    if isinstance(value, list | tuple):
        return [_with_absolute_paths(name, item) for item in value]
    if _is_path(name, value):
        return str(Path(value).expanduser().absolute())
    return value


def _is_path(name: str, value: Any) -> bool:
    """Whether a flag's value is a path or a glob pattern, rather than a hub name or other text."""
    if isinstance(value, Path) or name in _PATH_FLAGS:
        return True
    if name not in _PATH_OR_NAME_FLAGS:
        return False
    is_pattern = any(character in value for character in "*?[")
    return is_pattern or os.path.lexists(os.path.expanduser(value))  # noqa: PTH111


def _read_mapping(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    """Return the top-level key and value nodes of a YAML file.

    An empty file has none. Raises UserError if it cannot be read, is over MAX_BYTES, or is not a YAML
    mapping.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"--config: {path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise UserError(f"--config: {path} is over 1 MiB, too large for a list of flags; check what it is.")

    try:
        # This loader builds no objects, and leaves each value as text for the flag's own parser.
        root = yaml.compose(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"--config: {path} is not YAML in UTF-8 ({cause}); correct it.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config: {path} must have one flag a line, as in `global-batch-size: 48`.")
    return root.value
