"""A config file, in JSON or YAML 1.2, as plain values that any database can hold."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from charset_normalizer import from_bytes
from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from trainshed_core.config.problems import ConfigError, Path, dotted
from trainshed_core.config.unfinished import find_unfinished
from trainshed_core.errors import Problem

MAX_CONFIG_BYTES = 2**20
"""The largest config file, and the most text that its aliases may expand to."""
MAX_DEPTH = 32
"""How deep lists and mappings may nest."""
MAX_VALUES = 100_000
"""The most values in a config, with its aliases expanded."""
MAX_YAML_VALUES = 25_000
"""The most that may be written out in YAML, which is slow to read."""

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_JSON_START = re.compile(r'\s*\{\s*["}]')
_OLD_VERSION = re.compile(r"(?<![^\n\r\x85\u2028\u2029\ufeff])%YAML[ \t]+0*1\.0*1\b")
"""YAML 1.2 reads such a file by its own rules. Those of 1.1 take 010 for 8 and `no` for false."""
_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {_TAG + name for name in ("str", "timestamp", "value", "merge", "yaml")}
_VALUE_TAGS = {_TAG + name for name in ("null", "bool", "int", "float")}
_NO_BREAK = "a no-break space, as pasted from a web page; use plain spaces"
_HABITS = {
    re.compile("^ *(- )?\xa0|[:-]\xa0", re.MULTILINE): _NO_BREAK,
    re.compile(r"^ *\t", re.MULTILINE): "a tab; indent with spaces",
    re.compile(r"^ *```", re.MULTILINE): "a Markdown fence; remove it",
    re.compile(r"^[\t ]*/[/*]", re.MULTILINE): "a comment; begin it with `#`",
}
"""What is most likely to blame where a file does not parse, though the parser trips further on."""
_TOO_DEEP = f"lists and mappings are nested more than {MAX_DEPTH} deep"
_TOO_LONG = f"YAML may hold {MAX_YAML_VALUES:,} values; use JSON, or put large data in an upload"
_TOO_MANY = f"the config has more than {MAX_VALUES:,} values; put large data in an upload"


class YamlError(ConfigError):
    """Text that is not YAML. `cause` says why, without the `position` in the text."""

    def __init__(self, cause: str, position: str, line: int) -> None:
        super().__init__([Problem("", cause + position, line)])
        self.cause = cause


class Parsed(NamedTuple):
    values: dict[str, Any]
    lines: dict[str, int]
    """For YAML, the line of each dotted field."""


def parse_config_text(data: bytes) -> dict[str, Any]:
    """The mapping that a config file holds. Raises `ConfigError`."""
    return parse_with_lines(data).values


def parse_with_lines(data: bytes) -> Parsed:
    if len(data) > MAX_CONFIG_BYTES:
        raise _error(f"the config is larger than {MAX_CONFIG_BYTES:,} bytes")
    text = _decode(data)
    reader = _Reader()
    config = reader.read(text)
    if not isinstance(config, dict):
        found = "is empty" if config is None else "is not a mapping"
        raise _error(f"the config {found}; it needs keys such as `model: ...` and `data: ...`")
    return Parsed(config, reader.lines)


def _decode(data: bytes) -> str:
    # A sample this small leaves nothing to statistics: the first encoding that fits is taken.
    encodings = ["utf_8", "utf_16", "utf_32", "cp1252"]
    match = from_bytes(
        data, steps=1, chunk_size=1, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None:
        raise _error("the config is not text; save it as UTF-8")
    return str(match)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with any repeated keys still in it."""


class _BoundedComposer(Composer):
    """Stops at a limit at once, rather than after it has read the whole file."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._values += index is not None  # A key has no index.
        if self._values > MAX_YAML_VALUES or self.depth > MAX_DEPTH:
            line = self.parser.peek_event().start_mark.line + 1
            raise _error(_TOO_DEEP if self.depth > MAX_DEPTH else _TOO_LONG, line=line)
        return super().compose_node(parent, index)


class _Reader:
    """Turns what either parser gives into plain values, under the same rules and limits."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.Composer = _BoundedComposer
        self._values = 0
        self._characters = 0
        self._noted_characters = 0

    def read(self, text: str) -> Any:
        # JSON is YAML too, but its own parser is a hundred times as fast, and allows tabs.
        try:
            tree = json.loads(text, object_pairs_hook=_Pairs)
        except RecursionError:
            raise _error(_TOO_DEEP) from None
        except ValueError as as_json:
            try:
                tree = self._compose(text)
            except MarkedYAMLError as as_yaml:
                raise _syntax_error(text, as_json, as_yaml) from None
        return self._value(tree, (), 0)

    def _compose(self, text: str) -> Node | None:
        try:
            node: Node | None = self._yaml.compose(_OLD_VERSION.sub("%YAML 1.2", text))
        except ReaderError as error:
            message = f"the character U+{error.character:04X} is not text; save the file as UTF-8"
            raise _error(message, line=text.count("\n", 0, error.position) + 1) from None
        except ConfigError:
            raise
        except (AssertionError, ValueError, OverflowError):
            # What ruamel raises for `%YAML 1.9` and for `"\UFFFFFFFF"`.
            raise _error("not valid YAML 1.2: a directive or an escape is out of range") from None
        return node

    def _value(self, source: Any, path: Path, depth: int) -> Any:
        self._count(depth)
        if isinstance(source, _Pairs | MappingNode):
            return self._mapping(source, path, depth)
        if isinstance(source, SequenceNode):
            self._check_tag(source, path, {_TAG + "seq"})
            for index, item in enumerate(source.value):
                self._note_line((*path, index), item.start_mark.line + 1)
            source = source.value
        if isinstance(source, list):
            return [self._value(item, (*path, i), depth + 1) for i, item in enumerate(source)]
        value = self._scalar(source, path) if isinstance(source, ScalarNode) else source
        if value is not None and _holds_text(path) and not isinstance(value, str):
            value = json.dumps(value)
        if isinstance(value, float) and not math.isfinite(value):
            raise self._error_at(path, "should be a finite number")
        return self._text(value, path) if isinstance(value, str) else value

    def _mapping(self, source: _Pairs | MappingNode, path: Path, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, item in source if isinstance(source, _Pairs) else self._pairs(source, path):
            if key is None:
                other = self._value(item, path, depth + 1)
                if not isinstance(other, dict):
                    raise self._error_at(path, "`<<` takes a mapping or a list of mappings")
                merged = other | merged
            elif self._text(key, path) in own:
                raise self._error_at((*path, key), "this key is given twice; keep one of them")
            else:
                own[key] = self._value(item, (*path, key), depth + 1)
        return merged | own

    def _pairs(self, node: MappingNode, path: Path) -> Iterator[tuple[str | None, Node]]:
        """Keys are text as they are written. The key None stands for a mapping to merge in."""
        self._check_tag(node, path, {_TAG + "map"})
        for key, item in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise _error("a key should be text, not a list or a mapping", path, line)
            if key.value.startswith("\xa0"):
                raise _error(f"indented with {_NO_BREAK}", line=line)
            if key.tag == _TAG + "merge":
                others = item.value if isinstance(item, SequenceNode) else [item]
                yield from ((None, other) for other in others)
            else:
                self._note_line((*path, key.value), line)
                yield _join_surrogates(key.value), item

    def _scalar(self, node: ScalarNode, path: Path) -> Any:
        self._check_tag(node, path, _TEXT_TAGS | _VALUE_TAGS)
        if node.tag in _TEXT_TAGS or (_holds_text(path) and node.tag != _TAG + "null"):
            return _join_surrogates(node.value)
        self._text(node.value, path)
        try:
            value = self._yaml.constructor.construct_object(node)
            str(value)  # Python refuses to write out an integer of thousands of digits.
        except (ValueError, LookupError):
            raise self._error_at(
                path, "cannot be read as a number; quote it if it is text"
            ) from None
        return value

    def _text(self, text: str, path: Path) -> str:
        self._characters += len(text)
        if self._characters > MAX_CONFIG_BYTES:
            raise _error(f"the config's aliases expand to more than {MAX_CONFIG_BYTES:,} bytes")
        if bad := _UNSTORABLE.search(text):
            raise self._error_at(path, f"holds U+{ord(bad[0]):04X}, which is not text; remove it")
        return text

    def _note_line(self, path: Path, line: int) -> None:
        """Aliases under long keys could make gigabytes of fields, so the later ones get no line."""
        if self._noted_characters < 2 * MAX_CONFIG_BYTES:
            self.lines[field := dotted(path)] = line
            self._noted_characters += len(field)

    def _count(self, depth: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise _error(_TOO_MANY)
        if depth > MAX_DEPTH:
            raise _error(_TOO_DEEP)

    def _check_tag(self, node: Node, path: Path, allowed: set[str]) -> None:
        if node.tag not in allowed:
            tag = str(node.tag).replace(_TAG, "!!")
            raise self._error_at(path, f"the tag {tag!r} is not supported; write a plain value")

    def _error_at(self, path: Path, message: str) -> ConfigError:
        return _error(message, path, self.lines.get(dotted(path)))


def _holds_text(path: Path) -> bool:
    """Whether a value here is text whatever it looks like, so that `v: 1.10` keeps its zero."""
    if path[:-1] == ("script", "args"):
        return isinstance(path[-1], int)
    return path in (("name",), ("init_from", "job")) or path[:-1] in (
        ("labels",),
        ("environment", "vars"),
    )


def _join_surrogates(text: str) -> str:
    """JSON escapes a character past U+FFFF as two halves, which ruamel leaves apart."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _syntax_error(text: str, as_json: ValueError, as_yaml: MarkedYAMLError) -> ConfigError:
    if isinstance(as_json, json.JSONDecodeError) and _JSON_START.match(text):
        return _error(f"not valid JSON: {as_json.msg} (column {as_json.colno})", (), as_json.lineno)
    mark, began = as_yaml.problem_mark or as_yaml.context_mark, as_yaml.context_mark
    for pattern, cause in _HABITS.items():
        if found := pattern.search(text, 0, mark.index + 3):
            return _error(f"not valid YAML: {cause}", line=text.count("\n", 0, found.start()) + 1)
    if "\n" in text and (unfinished := find_unfinished(text, as_yaml)):
        cause, mark = unfinished
        return YamlError(f"not valid YAML: {cause}", f" (column {mark.column + 1})", mark.line + 1)
    what = ", ".join(part for part in (as_yaml.context, as_yaml.problem) if part)[:300]
    since = f"; that began on line {began.line + 1}" if began and began.line != mark.line else ""
    if "\n" not in text and text.count(": ") > 1:
        since = "; if its line breaks were lost, use curl's --data-binary in place of -d"
    return YamlError(
        f"not valid YAML: {what}", f" (column {mark.column + 1}){since}", mark.line + 1
    )


def _error(message: str, path: Path = (), line: int | None = None) -> ConfigError:
    return ConfigError.at(dotted(path), message, line)
