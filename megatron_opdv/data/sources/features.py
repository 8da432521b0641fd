"""Column types of the `datasets` library whose stored values stand for something else."""

import json
from typing import Any

import pyarrow as pa

from megatron_opdv.data.types import JsonNumber

_ENCODED_TYPES = (b'"ClassLabel"', b'"Json"')


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """Return the features that `datasets` stored in a file's schema; none if no column needs decoding."""
    metadata = schema.metadata or {}
    stored = metadata.get(b"huggingface", b"")
    if not any(name in stored for name in _ENCODED_TYPES):
        return {}
    from datasets import Features  # takes seconds to import

    return Features.from_arrow_schema(schema)


def decoded(value: Any, feature: Any) -> Any:
    """Return a stored value with class numbers as their names and JSON parsed. Images stay encoded.

    Args:
        value: A record, or one value of it, as Arrow gives it.
        feature: Its type in `datasets`: a dict of them for a record, or None to leave the value as it is.

    Raises:
        ValueError: If a number is no class.
    """
    if value is None or feature is None:
        return value
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: decoded(item, feature.get(name)) for name, item in value.items()}
    match getattr(feature, "_type", None):
        case "List" | "LargeList":
            return [decoded(item, feature.feature) for item in value]
        case "ClassLabel":
            return None if value == -1 else feature.int2str(value)  # -1 marks a row with no label
        case "Json":
            # `datasets` writes the JSON again with ten decimals, so the shortest form is the nearest guess.
            return json.loads(value, parse_float=lambda digits: JsonNumber(float(digits)))
    return value
