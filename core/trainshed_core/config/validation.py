"""Checking plain values against a model, with pydantic's errors put in a user's words."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel, ValidationError

from trainshed_core.config.base import ONE_LINE
from trainshed_core.config.problems import ConfigError, Path, dotted
from trainshed_core.errors import Problem, did_you_mean, nearest

MAX_PROBLEMS = 20
"""The most mistakes that one refusal lists."""

Model = TypeVar("Model", bound=BaseModel)
Error = Mapping[str, Any]
"""One of pydantic's errors."""

_EXPECTED = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "finite_number": "a finite number",
    "float_parsing": "a number",
    "float_type": "a number",
    "greater_than": "above {gt}",
    "greater_than_equal": "at least {ge}",
    "int_from_float": "a whole number",
    "int_parsing": "a whole number",
    "int_parsing_size": "a smaller number",
    "int_type": "a whole number",
    "less_than": "below {lt}",
    "less_than_equal": "at most {le}",
    "list_type": "a list",
    "model_attributes_type": "a mapping with a `type`",
    "model_type": "a mapping",
    "string_pattern_mismatch": "text that matches {pattern}",
    "string_too_long": "at most {max_length} characters long",
    "string_too_short": "at least {min_length} character long",
    "string_type": "text",
    "too_long": "at most {max_length} items long",
    "too_short": "at least {min_length} item long",
    "tuple_type": "a list",
}
_PATTERNS = {
    r"^[\w.]+:[\w.]+$": "`module:callable`",
    ONE_LINE: "one line of text",
    r"^[^\x00-\x1f\x7f=]+$": "one line of text, not empty and without `=`",
    r"^[A-Za-z_][A-Za-z0-9_]*$": "a name of letters, digits and `_` that starts with no digit",
}


def validate(model: type[Model], values: Any, at: Path = ()) -> Model:
    """`values`, which stand `at` this place of a config, as a `model`. Raises `ConfigError`."""
    try:
        valid = model.model_validate(values)
    except ValidationError as error:
        problems = _problems(model, values, error.errors(include_url=False)[: 50 * MAX_PROBLEMS])
    else:
        problems = list(_booleans_taken_as_numbers(values, valid, ()))
    if problems:
        raise ConfigError(ConfigError(problems[:MAX_PROBLEMS]).under(at))
    return valid


def describe(errors: Sequence[Error]) -> str:
    """What is wrong with one value. Each branch of a union has given an error of its own."""
    value = errors[0]["input"]
    for error in errors:
        if error["type"] == "missing":
            return "is missing"
        if error["type"] == "value_error":
            return str(error["ctx"]["error"])
        if error["type"] not in (*_EXPECTED, "literal_error", "enum"):
            return str(error["msg"])
    wanted = " or ".join(dict.fromkeys(_expected(error) for error in errors))
    choices = [word for error in errors for word in _choices(error)]
    hint = did_you_mean(value.lower(), choices) if _is_word(value) else ""
    return f"should be {wanted}, not {_show(value)}{hint}"


def unknown(what: str, word: str, known: Sequence[str]) -> str:
    """That `word` is no `what`, with the near spelling or else all the choices."""
    choices = f"; the choices are {', '.join(known)}" if known else ""
    return f"unknown {what}{did_you_mean(word[:200].lower(), known) or choices}"


def _expected(error: Error) -> str:
    context = error.get("ctx", {})
    if error["type"] in ("literal_error", "enum"):
        return str(context["expected"]).replace("'", '"')
    return _PATTERNS.get(context.get("pattern")) or _EXPECTED[error["type"]].format(**context)


def _choices(error: Error) -> list[str]:
    """The words of a `Literal` or an enum, which pydantic gives only as "'a', 'b' or 'c'"."""
    return re.findall(r"'(\w+)'", str(error.get("ctx", {}).get("expected", "")))


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 200


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return f"a {'mapping' if isinstance(value, dict) else 'list'} of {len(value)}"
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def _problems(model: type[BaseModel], values: Any, errors: Sequence[Error]) -> list[Problem]:
    found: dict[Path, list[Error]] = {}
    places: dict[Path, tuple[Any, type[BaseModel] | None]] = {}
    for error in errors:
        path, annotation, section = _locate(model, values, error)
        found.setdefault(path, []).append(error)
        places[path] = annotation, section

    problems: dict[Path, list[Problem]] = {}
    misspelt = set()
    around = {path[:length] for path in found for length in range(len(path))}
    for path, here in found.items():
        # A branch of a union that wanted another kind of value says nothing about this one.
        telling = [error for error in here if not error["type"].endswith("_type")]
        if not telling and path in around:
            continue
        annotation, section = places[path]
        kind, raised = here[0]["type"], (telling or here)[0].get("ctx", {}).get("error")
        if isinstance(raised, ConfigError):
            problems[path] = raised.under(path)
            continue
        where = path
        if kind == "extra_forbidden" and section:
            message, meant = _unknown_key(str(path[-1]), section)
            misspelt.add((*path[:-1], meant))
        elif kind in ("union_tag_invalid", "union_tag_not_found"):
            where, message = (*path, "type"), _unknown_type(here[0]["input"], annotation)
        else:
            message = describe(telling or here)
        problems[path] = [Problem(dotted(where), message)]
    return [
        problem
        for path, told in problems.items()
        if not (path in misspelt and found[path][0]["type"] == "missing")
        for problem in told
    ]


def _locate(
    model: type[BaseModel], value: Any, error: Error
) -> tuple[Path, Any, type[BaseModel] | None]:
    """The error's path without the names of union branches, its type, and the section it is in."""
    path: Path = ()
    annotation: Any = model
    section, tagged = None, False
    for index, part in enumerate(error["loc"], 1):
        last = index == len(error["loc"])
        inner = _section_of(annotation, value)
        if isinstance(value, dict) and inner and part == value.get("type") and not tagged:
            tagged = not (last and error["type"] == "extra_forbidden")
            if tagged:
                continue
        in_list = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            value = value[part]
        elif last and error["type"] == "missing":
            value = None
        else:
            continue
        path, section, tagged = (*path, part), inner, False
        annotation = _keys(inner).get(part) if inner else _item_type(annotation)
    return path, annotation, section


def _options(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _options(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for option in get_args(annotation):
            yield from _options(option)
    else:
        yield annotation


def _sections(annotation: Any) -> list[type[BaseModel]]:
    return [t for t in _options(annotation) if isinstance(t, type) and issubclass(t, BaseModel)]


def _types(section: type[BaseModel]) -> tuple[str, ...]:
    annotation = _keys(section).get("type")
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def _section_of(annotation: Any, value: Any) -> type[BaseModel] | None:
    if not isinstance(value, dict):
        return None
    sections = _sections(annotation)
    return next((s for s in sections if len(sections) == 1 or value.get("type") in _types(s)), None)


def _item_type(annotation: Any) -> Any:
    containers = (t for t in _options(annotation) if get_origin(t) in (list, dict))
    return next((get_args(container)[-1] for container in containers), None)


def _aliases(section: type[BaseModel]) -> dict[Any, str]:
    return {
        alias: name
        for name, field in section.model_fields.items()
        if isinstance(field.validation_alias, AliasChoices)
        for alias in field.validation_alias.choices
    }


def _keys(section: type[BaseModel]) -> dict[Any, Any]:
    """The type of each key that a section takes."""
    types = {name: field.annotation for name, field in section.model_fields.items()}
    return types | {alias: types[name] for alias, name in _aliases(section).items()}


def _unknown_key(key: str, section: type[BaseModel]) -> tuple[str, str | None]:
    """The message, and the key of the section that it may be a misspelling of."""
    if name := _aliases(section).get(key):
        return f"means the same as `{name}`, which is given too; keep one of them", None
    homes = [
        f"`{name}`"
        for name, field in section.model_fields.items()
        if any(key in _keys(inner) for inner in _sections(field.annotation))
    ]
    if homes and key != "type":
        return f"unknown key here; it belongs under {' or '.join(homes)}", None
    known = list(section.model_fields)
    return unknown("key", key, known), nearest(key[:200].lower(), known)


def _unknown_type(value: Any, annotation: Any) -> str:
    types = [name for section in _sections(annotation) for name in _types(section)]
    if not isinstance(value, dict) or "type" not in value:
        return f"is missing; the choices are {', '.join(types)}"
    return unknown(f"type {_show(value['type'])}", str(value["type"]), types)


def _booleans_taken_as_numbers(given: Any, valid: Any, path: Path) -> Iterator[Problem]:
    """Pydantic would read `epochs: true` as 1, and its strict mode refuses far more than that."""
    if isinstance(given, bool) and not isinstance(valid, bool):
        yield Problem(dotted(path), f"should be a number, not {_show(given)}")
    elif isinstance(given, list):
        for index, (item, checked) in enumerate(zip(given, valid, strict=True)):
            yield from _booleans_taken_as_numbers(item, checked, (*path, index))
    elif isinstance(given, dict):
        names = _aliases(type(valid)) if isinstance(valid, BaseModel) else {}
        fields = dict(valid)
        for key, item in given.items():
            if (name := names.get(key, key)) in fields:
                yield from _booleans_taken_as_numbers(item, fields[name], (*path, key))
