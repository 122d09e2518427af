"""Writes config.md from the config's models: python docs/generate_config.py"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices

from trainshed_core.config.base import Section
from trainshed_core.config.json_schema import SweepConfig

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """\
# The config

<!-- Generated from the models: edit them, then run `python docs/generate_config.py`. -->

A config describes one job, and this page lists every key. It is JSON or YAML 1.2, so `1e-3` is a
number. Unknown and repeated keys are errors. `trainshed schema` gives its JSON Schema, with every
range, for editors.

```yaml
name: fashion-mlp
devices: {kind: cpu, count: 2}
model: {type: mlp, hidden: [512, 512]}
data: {type: npz, train: /data/train.npz, validation: /data/test.npz}
epochs: 3
batch_size: 128
optimizer:
  type: adam
  learning_rate: {type: warm_up, iterations: 100, main: {type: cosine, base: 1e-3}}
evaluators: [{type: accuracy}]
listeners: [{type: early_stopping, patience: 3}]
```

A *file* is an upload ref, a path on the worker nodes, or an fsspec URL. An *iteration* is one
optimizer update.
"""
INHERITANCE = """\
| the config | does not take |
| --- | --- |
| any | `name`, `labels`, `priority` |
| gives `epochs` or `iterations` | the other of the two |
| evaluates or predicts | `epochs`, `iterations`, `listeners`, `checkpoints`, `initializer`, \
`validation` |

A `data` without `type` is laid over that job's. The new job gets its own copy of the checkpoint
when it is submitted, and its stored config names the iteration.

```yaml
operation: inference
init_from: {job: j3f9c2a41b07, checkpoint: best}
data: {predict: /data/new.npz}
```
"""
FAMILIES = {
    "model": ("JobConfig", "model"),
    "data source": ("JobConfig", "data"),
    "optimizer": ("JobConfig", "optimizer"),
    "tracker": ("Adam", "learning_rate"),
    "initializer": ("JobConfig", "initializer"),
    "loss": ("CompositeTerm", "loss"),
    "evaluator": ("JobConfig", "evaluators"),
    "listener": ("JobConfig", "listeners"),
    "pruner": ("SweepSettings", "prune"),
}
"""Each kind of component, and a field that takes all its types."""
PLAIN = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
SHORT_MEANING = 40
"""A row with no more characters of meaning than this is quicker to read again than to look up."""

Schema = dict[str, Any]
Row = tuple[str, str, str, str]


def refs_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        if "$ref" in schema:
            yield schema["$ref"].rpartition("/")[2]
        yield from refs_in(list(schema.values()))
    elif isinstance(schema, list):
        for item in schema:
            yield from refs_in(item)


def subclasses(base: type[Section]) -> Iterator[type[Section]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def link(title: str) -> str:
    return f"[{title}](#{re.sub('[`,]', '', title).replace(' ', '-')})"


def one_line(text: str) -> str:
    return " ".join(text.split())


def table(rows: list[Row]) -> list[str]:
    if not rows:
        return []
    lines = [("key", "value", "default", "meaning"), ("---",) * 4, *rows]
    cells = [" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines]
    return ["".join(f"| {line} |\n" for line in cells)]


class Reference:
    def __init__(self) -> None:
        root = SweepConfig.model_json_schema()
        del root["required"]  # Only a sweep has `sweep`.
        self.schemas: dict[str, Schema] = root["$defs"] | {"JobConfig": root}
        self.classes = {section.__name__: section for section in subclasses(Section)}
        self.classes["JobConfig"] = SweepConfig
        self.members = {
            family: list(refs_in(self.schemas[owner]["properties"][field]))
            for family, (owner, field) in FAMILIES.items()
        }
        self.first_written: dict[Row, str] = {}
        self.members["loss"] += refs_in(root["properties"]["loss"])
        self.titles = {
            name: key
            for owner in ("JobConfig", "Checkpoints", "Composite", "Idx")
            for key, field in self.schemas[owner]["properties"].items()
            for name in refs_in(field)
            if "type" not in self.schemas[name]["properties"]
        } | {
            "IdxFiles": "idx files",
            "PrintedMetric": "printed metric",
            "Parameter": "sweep parameter",
        }

    def render(self) -> str:
        contents = f"Components, each chosen by its `type`: {', '.join(map(link, FAMILIES))}.\n"
        parts = [INTRODUCTION, contents, "## Top level\n", *table(self.rows("JobConfig"))]
        for name, title in self.titles.items():
            parts += [f"## {title}\n", self.schemas[name]["description"] + "\n"]
            parts += [INHERITANCE] if name == "InitFrom" else []
            parts += table(self.rows(name))
        for family, members in self.members.items():
            parts += self.family(family, list(dict.fromkeys(members)))
        return "\n".join(parts)

    def family(self, family: str, names: list[str]) -> Iterator[str]:
        rows = {name: self.rows(name) for name in names}
        built_in = [rows[name] for name in names if "Python" not in name]
        shared = [row for row in built_in[0] if all(row in others for others in built_in)]
        yield f"## {family}\n"
        if shared:
            yield "Every built-in type takes these keys besides its own.\n"
            yield from self.table_without_repeats(shared, family)
        for name in names:
            kind = self.schemas[name]["properties"]["type"]
            types = ", ".join(f"`{value}`" for value in kind.get("enum") or [kind["const"]])
            yield f"### {types} {family}\n"
            yield self.schemas[name]["description"] + "\n"
            own = [row for row in rows[name] if "Python" in name or row not in shared]
            yield from self.table_without_repeats(own, f"{types} {family}")

    def table_without_repeats(self, rows: list[Row], title: str) -> Iterator[str]:
        """A row that an earlier heading has becomes a link to that."""
        new: list[Row] = []
        repeated: dict[str, list[str]] = {}
        for row in rows:
            first = self.first_written.setdefault(row, title)
            if first == title or len(row[-1]) <= SHORT_MEANING:
                new.append(row)
            else:
                repeated.setdefault(first, []).append(row[0])
        yield from table(new)
        if repeated:
            places = (f"{', '.join(keys)} as under {link(at)}" for at, keys in repeated.items())
            yield f"It {'also ' if new else ''}takes {'; '.join(places)}.\n"

    def rows(self, name: str) -> list[Row]:
        schema = self.schemas[name]
        rows = []
        for key, field in schema["properties"].items():
            if key == "type":
                continue
            alias = self.classes[name].model_fields[key].validation_alias
            keys = alias.choices if isinstance(alias, AliasChoices) else [key]
            default = field.get("default")
            shown = (
                "" if default in (None, "") or isinstance(default, dict) else json.dumps(default)
            )
            shown = "required" if key in schema.get("required", ()) else shown and f"`{shown}`"
            spellings = " or ".join(f"`{spelling}`" for spelling in keys)
            meaning = one_line(field.get("description", ""))
            rows.append((spellings, self.kind(field), shown.replace('"', ""), meaning))
        return rows

    def kind(self, schema: Schema) -> str:
        if "discriminator" in schema:
            members = set(refs_in(schema))
            return next(link(f) for f, names in self.members.items() if members <= set(names))
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return " or ".join(self.kind(o) for o in options if o.get("type") != "null")
        if "$ref" in schema:
            name = next(refs_in(schema))
            others = {"JsonValue": "anything", "Python": "`module:callable`, or `{factory, args}`"}
            return others.get(name) or link(self.titles[name])
        if "enum" in schema:
            return ", ".join(f"`{value}`" for value in schema["enum"])
        if items := schema.get("prefixItems"):
            return f"[{', '.join(map(self.kind, items))}]"
        if schema["type"] == "array":
            return f"list of {self.kind(schema['items'])}"
        if schema["type"] == "object":
            values = [*schema.get("patternProperties", {}).values()]
            return (
                f"mapping to {self.kind(values[0] if values else schema['additionalProperties'])}"
            )
        return "file" if schema.get("format") == "file" else PLAIN[schema["type"]]


if __name__ == "__main__":
    PAGE.write_text(Reference().render(), encoding="utf-8")
