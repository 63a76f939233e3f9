"""Values as JSON. One that JSON lacks is an object whose "$type" is one of a fixed list."""

import datetime
import decimal
import math
import zoneinfo
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxglm.runtime.devices import to_host

_TYPE_KEY = "$type"
_JSON_SCALARS = (type(None), bool, int, str)
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}

# A "$type" and the other entries of its object, which are then encoded in turn.
type Tagged = tuple[str, dict[str, Any]]
# Stores an array, given the keys that lead to it, and returns the name of its archive member.
type ArrayWriter = Callable[[tuple[str, ...], np.ndarray], str]


def encode_value(value: Any, keys: tuple[str, ...], add_array: ArrayWriter) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS" and value.itemsize != 16:
        value = value.item()
    if type(value) in _JSON_SCALARS or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is list:
        return [x if type(x) is str else encode_value(x, keys, add_array) for x in value]
    if type(value) is dict and all(type(key) is str and key != _TYPE_KEY for key in value):
        return {key: encode_value(x, (*keys, key), add_array) for key, x in value.items()}
    if type(value) is np.ndarray or isinstance(value, np.generic | jax.Array):
        array = np.asarray(to_host(value))
        if array.dtype.kind in "biufmMUS":
            # An axis along which the values are shared is stored once.
            compact = array[(*(slice(None if x else 1) for x in array.strides), ...)]
            entries = {"file": add_array(keys, compact), "shape": list(array.shape)}
            return {_TYPE_KEY: "scalar" if isinstance(value, np.generic) else "array", **entries}
    if (tagged := _describe_value(value)) is None:
        raise ValueError(
            f"cannot save this fit: its {'.'.join(keys)} holds {value!r}, and the file format has "
            f"no {type(value).__name__}; convert it to text, numbers or dates, and fit again"
        )
    entries = {key: encode_value(x, keys, add_array) for key, x in tagged[1].items()}
    return {_TYPE_KEY: tagged[0], **entries}


def _describe_value(value: Any) -> Tagged | None:
    kind = type(value)
    if kind in _COLLECTIONS.values():
        return kind.__name__, {"items": list(value)}
    if kind is dict:
        return "dict", {"keys": list(value), "items": list(value.values())}
    if kind is range:
        return "range", {"items": [value.start, value.stop, value.step]}
    if kind is np.ndarray and value.dtype == object:
        return "objects", {"items": value.ravel().tolist(), "shape": list(value.shape)}
    if kind in (float, decimal.Decimal, datetime.date):
        return kind.__name__.lower(), {"text": str(value)}
    if kind is bytes:
        return "bytes", {"text": value.hex()}
    if kind in (datetime.datetime, datetime.time):
        text = value.replace(tzinfo=None).isoformat()
        return kind.__name__, {"text": text, "zone": value.tzinfo, "fold": value.fold}
    if kind is datetime.timedelta:
        return "timedelta", {"items": [value.days, value.seconds, value.microseconds]}
    if kind is datetime.timezone:
        return "utc_offset", {"offset": value.utcoffset(None)}
    if kind is zoneinfo.ZoneInfo and value.key:
        return "time_zone", {"text": value.key}
    if kind.__module__.partition(".")[0] != "pandas":
        return None
    from jaxglm.api.saving import pandas_values

    return pandas_values.describe_value(value)


def decode_object(entries: dict[str, Any], read_array: Callable[[str], np.ndarray]) -> Any:
    """The value of a JSON object whose entries are decoded already."""
    match kind := entries.get(_TYPE_KEY):
        case None:
            return entries
        case "array" | "scalar":
            array, shape = read_array(entries["file"]), tuple(entries["shape"])
            array = array if array.shape == shape else np.broadcast_to(array, shape)
            return array[()] if kind == "scalar" else array
        case "tuple" | "set" | "frozenset":
            return _COLLECTIONS[kind](entries["items"])
        case "dict":
            return dict(zip(entries["keys"], entries["items"], strict=True))
        case "range":
            return range(*entries["items"])
        case "objects":
            return np.fromiter(entries["items"], object).reshape(entries["shape"])
        case "float":
            return float(entries["text"])
        case "decimal":
            return decimal.Decimal(entries["text"])
        case "bytes":
            return bytes.fromhex(entries["text"])
        case "date":
            return datetime.date.fromisoformat(entries["text"])
        case "datetime" | "time":
            parsed = (datetime.time if kind == "time" else datetime.datetime).fromisoformat(
                entries["text"]
            )
            return parsed.replace(tzinfo=entries["zone"], fold=entries["fold"])
        case "timedelta":
            return datetime.timedelta(*entries["items"])
        case "utc_offset":
            return datetime.timezone(entries["offset"])
        case "time_zone":
            return zoneinfo.ZoneInfo(entries["text"])
    from jaxglm.api.saving import pandas_values

    return pandas_values.decode_object(kind, entries)
