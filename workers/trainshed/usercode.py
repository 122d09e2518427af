"""A job's own modules, and the factories that its config names."""

import copy
import filecmp
import importlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trainshed.archives import as_sent, is_archive, unpack, wrapped_folder
from trainshed.data.cache import is_upload
from trainshed.data.files import LocalFile, locate
from trainshed_core.config.base import Python
from trainshed_core.config.uploads import Text, replace_texts
from trainshed_core.errors import JobError, did_you_mean
from trainshed_core.folders import CODE_LIMITS, is_litter

_NEEDED = sys.stdlib_module_names | {
    *("trainshed", "trainshed_core"),
    *("torch", "torchmetrics", "numpy", "safetensors", "pydantic", "msgspec"),
    *("pyarrow", "PIL", "fsspec", "charset_normalizer", "psutil", "typing_extensions"),
}
"""Modules that the loop runs on, and may import at any time. A job's module cannot replace one."""

_ASIDE = "_trainshed_job_code"
"""The package in which a factory still finds a job's module that has such a name."""


class _OwnModules:
    """An import finder that puts the job's modules ahead of installed ones.

    `sys.path` cannot: there a folder without `__init__.py` loses to any installed package, and a
    single file would bring all its neighbours along.
    """

    def __init__(self) -> None:
        self.folders: dict[str, Path] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.folders or name in _NEEDED:
            return None
        return PathFinder.find_spec(name, [str(self.folders[name])])


_own = _OwnModules()


def add_code(path: str, cache_dir: Path) -> None:
    """Make the modules of a `.py` file, a folder, a zip or a tar importable in this process."""
    code = locate(path, "code", cache_dir)
    if code.path.is_file() and code.path.suffix == ".py":
        folder = code.path.parent
        # The same upload under other names lies beside it.
        modules = {
            file.stem: file
            for file in folder.glob("*.py")
            if file.is_file() and filecmp.cmp(file, code.path, shallow=False)
        }
    else:
        folder = _add_folder(code, cache_dir)
        modules = dict(_modules_in(folder))
        _refuse_ambiguous_imports(code, modules)
        add_relative_pythonpath(folder)
    # Going through all loaded modules would copy a thousand pages of the fork server's.
    for top in [name for name in modules if name in sys.modules]:
        if top not in _NEEDED and top != "__main__":
            for loaded in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[loaded]
    _own.folders = dict.fromkeys(modules, folder)
    if code.path.is_dir() and (code.path / "__init__.py").exists():
        _own.folders.setdefault(code.path.name, code.path.parent)  # As when it is uploaded.
    if _own not in sys.meta_path:
        sys.meta_path.insert(0, _own)
    aside = sys.modules[_ASIDE] = ModuleType(_ASIDE)
    aside.__path__ = [str(folder)]
    importlib.invalidate_caches()


def add_relative_pythonpath(folder: Path) -> None:
    """Look for PYTHONPATH's relative entries in `folder`, as if Python had been started there."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if any(entry and not entry.startswith("/") for entry in entries):
        entries = [str(folder / entry) for entry in entries]
        sys.path[:0] = entries
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)


def with_folders(config: dict[str, Any], cache_dir: Path) -> dict[str, Any]:
    """`config`, with each uploaded folder that a factory is given made a folder again."""
    own_data = (config.get("data") or {}).get("type") == "python"

    def restore(text: Text) -> str:
        field, value, place = text
        for_factory = place == "argument" or (own_data and field.startswith("data."))
        if for_factory and is_upload(path := Path(value)) and path.is_file():
            return str(as_sent(LocalFile(path, field), cache_dir))
        return value

    return replace_texts(config, restore)


def call_factory(component: Python, field: str, *first_args: Any) -> Any:
    """What the component's factory returns. `field` is where in the config the component stands."""
    factory = _find_factory(component.factory, f"{field}.factory")
    try:
        signature = inspect.signature(factory)
    except ValueError:  # Some built-in callables have none.
        pass
    else:
        _check_arguments(signature, component, field, first_args)
    return factory(*first_args, **copy.deepcopy(component.args))


def _add_folder(code: LocalFile, cache_dir: Path) -> Path:
    """The folder of the top-level modules."""
    if code.path.is_dir():
        outer = code.path
    elif is_archive(code.path):
        outer = unpack(code, CODE_LIMITS, cache_dir)
    else:
        raise code.error("give a file whose name ends in .py, or a folder, or a zip or tar of one")
    # A lone folder is either a wrapper or a package. Both readings import; the likelier one wins.
    inner = wrapped_folder(outer, lambda name: name.endswith(".py")) or outer
    sys.path.extend(str(folder) for folder in dict.fromkeys([inner, outer]))
    return outer if (inner / "__init__.py").exists() else inner


def _modules_in(folder: Path) -> Iterator[tuple[str, Path]]:
    for entry in folder.iterdir():
        if is_litter(entry.name):
            continue
        if entry.suffix == ".py":
            yield entry.stem, entry
        # A folder of data, such as datasets/, must not hide the package of that name.
        elif entry.name.isidentifier() and any(entry.glob("*.py")):
            yield entry.name, entry


def _refuse_ambiguous_imports(code: LocalFile, modules: dict[str, Path]) -> None:
    """The job's `import random` would silently miss its own random.py."""
    if not (taken := sorted(_NEEDED.intersection(modules))):
        return
    imports = re.compile(rf"^\s*(?:from|import)\s+({'|'.join(taken)})\b".encode(), re.MULTILINE)
    for module in modules.values():
        for file in module.glob("*.py") if module.is_dir() else [module]:
            if found := imports.search(file.read_bytes()):
                name = found[1].decode()
                raise code.error(
                    f'{file.name} imports "{name}", which is both your {modules[name].name} and '
                    f"a module that training itself needs. Rename your {modules[name].name}"
                )


def _find_factory(factory: str, field: str) -> Callable[..., Any]:
    module, _, attributes = factory.partition(":")
    found: Any = _import(module, field)
    for name in attributes.split("."):
        if not hasattr(found, name):
            public = [other for other in dir(found) if not other.startswith("_")]
            raise JobError(f'{field}: "{module}" has no "{name}"{did_you_mean(name, public)}')
        found = getattr(found, name)
    if not callable(found):
        raise JobError(
            f'{field}: "{factory}" is of type {type(found).__name__}; name a function or a class'
        )
    return found  # type: ignore[no-any-return]


def _import(module: str, field: str) -> ModuleType:
    if "" in module.split("."):
        raise JobError(f'{field}: "{module}" is not the full name of a module')
    top = module.partition(".")[0]
    name = f"{_ASIDE}.{module}" if top in _own.folders and top in _NEEDED else module
    try:
        return importlib.import_module(name)
    except SyntaxError as error:
        file = Path(error.filename or module).name
        raise JobError(f"{field}: {file}, line {error.lineno}: {error.msg}") from error
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise JobError(f"{field}: {_no_such_module(error.name)}") from None
        raise JobError(
            f'{field}: importing "{module}" failed: {error}. '
            "Add that module to `code`, or its package to `environment.pip`"
        ) from error
    except ImportError as error:
        raise JobError(f'{field}: importing "{module}" failed: {error}') from error


def _no_such_module(name: str) -> str:
    parent, _, last = name.rpartition(".")
    if parent and last == "py":
        return f'write the module as "{parent}", without ".py"'
    if parent:
        known = pkgutil.iter_modules(getattr(sys.modules.get(parent), "__path__", []))
        return f'"{parent}" has no module "{last}"{did_you_mean(last, (m.name for m in known))}'
    if not _own.folders:
        return (
            f'no module "{name}" is installed, and the job has no `code`. '
            "Give your files as `code`, or name the package in `environment.pip`"
        )
    own = sorted(_own.folders)
    return (
        f'no module "{name}" is installed or in `code`, which has {", ".join(own[:20])}'
        f"{did_you_mean(name, own)}"
    )


def _check_arguments(
    signature: inspect.Signature, component: Python, field: str, first_args: tuple[Any, ...]
) -> None:
    parameters = signature.parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in component.args:
            if name not in parameters:
                raise JobError(
                    f'{field}.args: "{component.factory}" takes no argument "{name}"'
                    f"{did_you_mean(name, parameters)}"
                )
    try:
        signature.bind(*first_args, **component.args)
    except TypeError as error:
        raise JobError(f'{field}.args: cannot call "{component.factory}": {error}') from None
