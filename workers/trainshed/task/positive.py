"""Which of two classes is the positive one."""

import re
from collections.abc import Sequence

from trainshed_core.errors import JobError

_NO_AND_YES = {
    *(("0", "1"), ("-1", "1"), ("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t")),
    *(("negative", "positive"), ("neg", "pos")),
}


def named_positive(name: str | bool, classes: Sequence[str] | None) -> int:
    """The index of the class that `data.positive_class` names."""
    classes = classes or ("0", "1")
    if len(classes) != 2:
        raise JobError(
            f"data.positive_class: it chooses one of two classes, and the data has "
            f"{len(classes):,}; leave it out"
        )
    if name in classes:
        return classes.index(str(name))
    found = [index for index, each in enumerate(classes) if _plain(each) == _plain(str(name))]
    if len(found) != 1:
        raise JobError(
            f'data.positive_class: "{name}" is not a class of the data; set it to '
            f'"{classes[0]}" or "{classes[1]}"'
        )
    return found[0]


def evident_positive(classes: Sequence[str]) -> int | None:
    """1 where the names say that the second of two classes is the positive one, else None."""
    first, second = map(_plain, classes)
    negated = re.fullmatch(rf"no[tn]?[\W_]?{re.escape(second)}", first)
    return 1 if negated or (first, second) in _NO_AND_YES else None


def _plain(name: str) -> str:
    return name.strip().casefold().removesuffix(".0")
