"""Which parameters a name or glob in the config stands for."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from trainshed_core.errors import JobError, did_you_mean

_NAMES_SHOWN = 8


def matching(pattern: str, names: Sequence[str], field: str) -> list[str]:
    """The names that `pattern` matches. That there are none is an error."""
    found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        raise JobError(f'{field}: "{pattern}" matches no parameter{_hint(pattern, names)}')
    return found


def winners(patterns: Collection[str], names: Sequence[str], field: str) -> dict[str, str]:
    """The pattern that each matched name goes to: its exact name, else its longest glob."""
    rivals: dict[str, list[str]] = {}
    for pattern in sorted(patterns, key=lambda pattern: (-len(pattern), pattern)):
        for name in matching(pattern, names, field):
            rivals.setdefault(name, []).append(pattern)

    won = {name: _winner(name, rivals[name], field) for name in names if name in rivals}
    for idle in sorted(set(patterns) - set(won.values())):
        example = matching(idle, names, field)[0]
        raise JobError(
            f'{field}: "{idle}" wins no parameter, as each that it matches has a closer key '
            f'("{example}" goes to "{won[example]}"); remove it'
        )
    return won


def _winner(name: str, longest_first: list[str], field: str) -> str:
    if name in longest_first:
        return name
    best, *others = longest_first
    if others and len(others[0]) == len(best):
        raise JobError(
            f'{field}: "{best}" and "{others[0]}" tie for "{name}", being equally long; '
            "make one of them longer, or give that parameter's exact name"
        )
    return best


def _hint(pattern: str, names: Sequence[str]) -> str:
    modules = {name[:end] for name in names for end, char in enumerate(name) if char == "."}
    leaves = {name.rpartition(".")[2] for name in names}
    globs = [f"{module}.*" for module in modules] + [f"*.{leaf}" for leaf in leaves]
    if pattern in modules:
        near = did_you_mean(f"{pattern}.*", globs)
    else:
        near = did_you_mean(pattern, globs if "*" in pattern else [*names, *globs])
    shown = ", ".join(names[:_NAMES_SHOWN]) or "none"
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"{near or '.'} The parameters are: {shown}{more}"
