"""What a job with `init_from` and no `model` takes from the job that it starts from."""

from typing import Any

_NEVER_INHERITED = {"name", "labels", "priority"}
_LENGTH = {"epochs", "iterations"}
_OF_TRAINING = _LENGTH | {"listeners", "checkpoints", "initializer", "validation"}
_VALIDATION_SETS = {"validation", "validation_fraction"}


def inherit(source: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`values`, with the sections that it leaves out taken whole from the config `source`."""
    skipped = set(_NEVER_INHERITED)
    if values.get("operation", "training") != "training":
        skipped |= _OF_TRAINING
    if _LENGTH & values.keys():  # Else the source's other limit would end the job first.
        skipped |= _LENGTH
    merged = {key: value for key, value in source.items() if key not in skipped} | values
    data = values.get("data")
    if isinstance(data, dict) and "type" not in data:
        replaced = _VALIDATION_SETS if _VALIDATION_SETS & data.keys() else ()
        inherited = source["data"] or {}
        merged["data"] = {k: v for k, v in inherited.items() if k not in replaced} | data
    return merged
