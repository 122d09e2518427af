import io
import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from trainshed_core.config import parsing
from trainshed_core.config.parsing import (
    MAX_CONFIG_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    parse_config_text,
    parse_with_lines,
)
from trainshed_core.config.problems import ConfigError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)
numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)


def values_of(text):
    return st.recursive(
        st.none() | st.booleans() | numbers | text,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
        max_leaves=10,
    )


def parse(text):
    return parse_config_text(text.encode())


def refusal(data):
    with pytest.raises(ConfigError) as caught:
        parse_config_text(data if isinstance(data, bytes) else data.encode())
    [problem] = caught.value.problems
    return problem


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("1e-3", 0.001),
        ("010", 10),
        ("10_000", 10_000),
        ("no", "no"),
        ("true", True),
        ("~", None),
        ("2027-01-02", "2027-01-02"),
        ("12:30", "12:30"),
        ("=", "="),
        ("'1'", "1"),
        ("!!str 1", "1"),
        (r'"\ud83d\ude00"', "😀"),
        ("{1: a, null: b}", {"1": "a", "null": "b"}),
    ],
)
def test_values_are_those_of_yaml_1_2(written, value):
    parsed = parse(f"a: {written}")["a"]
    assert (parsed, type(parsed)) == (value, type(value))


def test_names_labels_and_variables_are_text_as_they_are_written():
    text = "name: 007\nlabels: {v: 1.10}\nenvironment: {vars: {A: true}}\ninit_from: {job: 1e3}"
    assert parse(text) == {
        "name": "007",
        "labels": {"v": "1.10"},
        "environment": {"vars": {"A": "true"}},
        "init_from": {"job": "1e3"},
    }
    assert parse('{"labels": {"v": 1, "w": false}}') == {"labels": {"v": "1", "w": "false"}}


def test_aliases_are_copies_and_merged_keys_give_way():
    config = parse("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: *a")
    assert config["c"] == {"x": 3, "y": 1, "z": 2}
    assert config["d"] == config["a"]
    assert config["d"] is not config["a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["name: café €\r\nseed: 1\r\n", '{\t"name": "café €", "seed": 1}'])
def test_a_file_reads_the_same_however_it_was_saved(text, encoding):
    assert parse_config_text(text.encode(encoding)) == {"name": "café €", "seed": 1}


def test_a_tables_encoding_is_not_taken_for_the_configs():
    assert parse("encoding: cp1252\nname: é") == {"encoding": "cp1252", "name": "é"}


def test_each_field_has_its_line():
    _, lines = parse_with_lines(b"a: 1\n\nb:\n  - x\n  - c: 2\n")
    assert lines == {"a": 1, "b": 3, "b.0": 4, "b.1": 5, "b.1.c": 5}


@pytest.mark.parametrize(
    ("data", "field", "line", "words"),
    [
        ("", "", None, "is empty"),
        ("- a", "", None, "not a mapping"),
        ("a:\n  b: 1\n  b: 2", "a.b", 3, "given twice"),
        ('{"a": {"b": 1, "b": 2}}', "a.b", None, "given twice"),
        ("a: 1\nb: [1, 2\nc: 3", "", 2, "`[` is never closed"),
        ("a: {b: [1], c: 2\nd:\n  - {e: 1}\nf: 3", "", 1, "`{` is never closed"),
        ("a: [{b: 1},\n  {c: 2\n  ]\nd: 3", "", 2, "`{` is never closed"),
        ("a: {b: 1,\n  c: 2\n  d: 3}", "", 3, "began on line 1"),
        ("a: 1\nepochs 10\n\n# later\nb: 2", "", 2, "no `: `"),
        ("a: 1\nepochs:10\nb: 2", "", 2, "no `: `"),
        ("epochs 10\nb: 2", "", 1, "no `: `"),
        ("a:\n  type adam\n  b: 2", "", 2, "no `: `"),
        ("a:\n  - type adam\n    b: 2", "", 2, "no `: `"),
        ("a: x\n  b: 2", "", 2, "not allowed here"),
        ("a: 1\nb: 'x\nc: 3\n", "", 2, "quote is never closed"),
        ('a: "x\nb: 2\nc: {factory: "m:f"}\n', "", 1, "quote is never closed"),
        ('a: {b: "x}\nc: ""\nd: 3\n', "", 1, "quote is never closed"),
        ("a: 'x\nb: 2  # don't\n", "", 1, "quote is never closed"),
        ('a: "two\n  lines"\nb: @', "", 3, "cannot start"),
        ('{"a": 1,\n "b" 2}', "", 2, "not valid JSON"),
        ("a:\n\tb: 1", "", 2, "indent with spaces"),
        ("a:\xa01\nb: 2", "", 1, "no-break space"),
        ("a:\n\xa0\xa0b: 2", "", 2, "no-break space"),
        ("```yaml\na: 1\n```", "", 1, "Markdown fence"),
        ('// mine\n{\n"a": 1}', "", 1, "`#`"),
        ("a: 1\n---\nb: 2", "", 2, "single document"),
        ("a: *b", "", 1, "undefined alias"),
        ("a: !!python/object/apply:print [1]", "a", 1, "not supported"),
        ("a: !!int x", "a", 1, "as a number"),
        ("a: 0x" + "f" * 5000, "a", 1, "as a number"),
        ('{"a": ' + "9" * 5000 + "}", "a", 1, "as a number"),
        ("a: .nan", "a", 1, "finite"),
        ('{"a": [1e999]}', "a.0", None, "finite"),
        ("[1]: a", "", 1, "should be text"),
        ("a: {<<: 1}", "a", 1, "takes a mapping"),
        (r'a: "\0"', "a", 1, "U+0000"),
        (r'a: "\ud800"', "a", 1, "U+D800"),
        (r'a: "\UFFFFFFFF"', "", None, "out of range"),
        ("%YAML 1.9\n---\na: 1", "", None, "out of range"),
        ("a: 1\nb: \x07", "", 2, "U+0007"),
        (b"\x81\x8d\xff", "", None, "not text"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_broken_file_is_refused_with_its_cause(data, field, line, words):
    problem = refusal(data)
    assert (problem.field, problem.line) == (field, line)
    assert words in problem.message


@pytest.mark.parametrize("start", ['{"a": ', "{a: "])
def test_nesting_is_bounded(start):
    def nested(depth):
        return start + "[" * depth + "]" * depth + "}"

    assert parse(nested(MAX_DEPTH))
    assert "nested" in refusal(nested(MAX_DEPTH + 1)).message
    assert "nested" in refusal(nested(100_000)).message


def test_size_and_aliases_are_bounded():
    laughs = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(15))
    assert "values" in refusal("a0: &a0 1\n" + laughs).message
    assert "expand" in refusal(f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]").message
    assert "nested" in refusal("a: &a [*a]").message
    assert "nested" in refusal("a: &a {<<: *a}").message
    assert "values" in refusal(json.dumps({"a": [0] * MAX_VALUES})).message
    assert "larger" in refusal("#" * (MAX_CONFIG_BYTES + 1)).message


def test_yaml_is_not_read_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_YAML_VALUES", 10)
    assert refusal("a:\n" + "- 0\n" * 100 + "@ not YAML").line == 11


@seeded
@given(values_of(texts), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_json_comes_back_as_it_was(value, escaped, encoding):
    data = json.dumps({"a": value}, ensure_ascii=escaped).encode(encoding)
    assert parse_config_text(data) == {"a": value}


@seeded
@given(values_of(st.text("a1e.-:#' é😀", max_size=6)), st.booleans())
def test_any_yaml_comes_back_as_it_was(value, flow):
    yaml, file = YAML(typ="safe", pure=True), io.BytesIO()
    yaml.default_flow_style = flow
    yaml.dump({"a": value}, file)
    # ruamel.yaml leaves text that starts with a colon unquoted here, and cannot read that itself.
    assume(not (flow and re.search(rb"([{\[,]|:\s)\s*:", file.getvalue())))
    assert parse_config_text(file.getvalue()) == {"a": value}


PIECES = [
    *"[]{},:-?|>'\"#%@`\\\n\t a1._\0\xa0",
    *(": ", "- ", "&a ", "*a", "<<: ", "! ", "!!int ", "!!float ", "!!bool ", "!!map ", "!%ff "),
    *("---\n", "%YAML 1.1\n", "%TAG ! a\n", "0x", "0o", "\\ud800", "\\x", "name: ", ".inf"),
]


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join).map(str.encode) | st.binary())
def test_any_bytes_give_values_that_can_be_stored_or_a_refusal(data):
    for file in data, b"a: " + data:
        try:
            config = parse_config_text(file)
        except ConfigError:
            continue
        assert parse(json.dumps(config, allow_nan=False, ensure_ascii=False)) == config


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_a_version_directive_changes_no_value(version):
    text = f"# first\n%YAML {version}\n---\na: 010\nb: 1:30\nc: no\n"
    assert parse_config_text(text.encode()) == {"a": 10, "b": "1:30", "c": "no"}


def test_aliases_under_long_keys_take_little_memory():
    inner = f"{{a: &a [{'1,' * 200}], b: [{'*a ,' * 200}]}}"
    text = f"{{{'k' * 200}: " * 28 + inner + "}" * 28
    _, lines = parse_with_lines(text.encode())
    assert sum(map(len, lines)) < 3 * MAX_CONFIG_BYTES
