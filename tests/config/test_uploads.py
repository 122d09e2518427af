import pytest

from trainshed_core.config.uploads import Text, find_texts, find_uploads

SHA256 = "41ab" * 16


def test_the_models_say_which_keys_are_files():
    config = {
        "name": "a",
        "labels": {"args": "a"},
        "code": "a",
        "data": {"train": {"images": "a"}, "validation": "a", "target": "a"},
        "model": {"factory": "a", "args": {"files": ["a"], "code": "a"}},
        "environment": {"vars": {"args": "a"}},
    }
    assert {text.field: text.place for text in find_texts(config)} == {
        "code": "file",
        "data.train.images": "file",
        "data.validation": "file",
        "data.target": "other",
        "model.factory": "other",
        "model.args.files.0": "argument",
        "model.args.code": "argument",
        "environment.vars.args": "other",
    }


def test_a_name_or_a_label_is_never_an_upload():
    ref = f"upload:{SHA256}"
    assert find_uploads({"name": ref, "labels": {"a": ref}, "code": ref}) == {"code": SHA256}


@pytest.mark.parametrize(
    ("value", "place", "is_broken"),
    [
        (f"upload:{SHA256}", "file", False),
        ("upload:train.csv", "file", True),
        (f"upload:{SHA256[:12]}", "argument", True),
        ("upload:never", "argument", False),
        (f"upload:{SHA256[:12]}", "other", False),
    ],
)
def test_a_ref_that_was_cut_short_is_told_from_other_text(value, place, is_broken):
    assert Text("a", value, place).is_broken_ref == is_broken
