"""A config as YAML that reads back as exactly the same values."""

import io
import json
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

_INLINE_WIDTH = 72
"""A list or mapping that is no longer than this is written on one line."""


def tidy(config: BaseModel, *, defaults: bool) -> dict[str, Any]:
    """The config's values with each `type` first, without unset keys and maybe without defaults."""
    whole = config.model_dump(mode="json")
    values: dict[str, Any] = _tidy(config, whole, defaults)
    # A default may depend on other keys, as a script's stall timeout does.
    read = type(config).model_validate(values).model_dump(mode="json")
    return values | {key: value for key, value in whole.items() if read[key] != value}


def _tidy(checked: Any, plain: Any, defaults: bool) -> Any:
    if isinstance(checked, list):
        return [_tidy(*pair, defaults) for pair in zip(checked, plain, strict=True)]
    if isinstance(checked, dict):
        return {key: _tidy(checked[key], item, defaults) for key, item in plain.items()}
    if not isinstance(checked, BaseModel):
        return plain
    values = {"type": plain["type"]} if "type" in plain else {}
    for key, field in type(checked).model_fields.items():
        value = getattr(checked, key)
        if value is not None and (defaults or value != field.default):
            values[key] = _tidy(value, plain[key], defaults)
    return values


def to_yaml(values: dict[str, Any]) -> str:
    """Each top-level key starts a line, and no value is folded over several."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.width = 2**30
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.brace_single_entry_mapping_in_flow_sequence = True
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent(self, data: Any) -> None:
        top = self.represent_data(data)
        top.flow_style = False
        self.serializer.serialize(top)

    def represent_data(self, data: Any) -> Any:
        node = super().represent_data(data)
        if isinstance(data, dict | list):
            is_short = len(json.dumps(data).replace('"', "")) <= _INLINE_WIDTH
            node.flow_style = is_short or all(isinstance(item, int | float) for item in data)
        elif isinstance(data, str) and (not data.isprintable() or data.startswith(("?", ":"))):
            # ruamel would write these bare or over several lines, and misread them itself.
            node.style = '"'
        return node
