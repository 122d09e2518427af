"""Which variables and packages a fork server has consulted, and so fixed for all its children.

A job that sets one of them needs a fork server of its own. Any other is forked from the warm one.
"""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import DistributionFinder
from typing import Any

from msgspec import Struct

_READ_UNSEEN = re.compile(
    r"_?(PYTHON|LD_|GLIBC_|MALLOC_|MIMALLOC_|JE_|LC_|LANG$|TZ$|TZDIR$|OPENSSL_"
    r"|G?OMP_|KMP_|MKL|OPENBLAS_|GOTO_|NPY_|NUMPY_|ARROW_|ONEDNN_|DNNL_|LRU_CACHE_"
    r"|TORCH|PYTORCH_|ATEN_|C10_|CAFFE2_|FBGEMM_|KINETO_|GLOG_|FSSPEC_|TQDM_)"
)
"""What the loader, the interpreter and compiled libraries read, or a scan for a prefix finds."""
_APART = (
    "CUDA_VISIBLE_DEVICES",
    "PYTHONBREAKPOINT",
    "PYTHONPATH",
    "PYTHONUNBUFFERED",
    "TORCH_HOME",
    "TRAINSHED_FAST_PATHS",
)
"""These are read again in a forked process, or are given effect by other means."""


class Consulted(Struct):
    variables: set[str] = set()
    packages: set[str] = set()
    """Top-level modules and distributions that were looked for, whether or not they were found."""

    def variables_among(self, variables: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value
            for name, value in variables.items()
            if (name in self.variables or _READ_UNSEEN.match(name)) and name not in _APART
        }

    def any_package_of(self, names: Iterable[str]) -> bool:
        return not self.packages.isdisjoint(map(_normalized, names))


@contextmanager
def recording() -> Iterator[Consulted]:
    """Note the variables and packages that the code inside looks up."""
    consulted = Consulted()
    plain: Any = type(os.environ)

    scan: deque[str] = deque()

    class Environ(plain):  # type: ignore[misc]
        """Reading every variable in turn, as `dict(os.environ)` does, consults none of them."""

        def __iter__(self) -> Iterator[str]:
            scan.clear()
            scan.extend(super().__iter__())
            return iter(list(scan))

        def __getitem__(self, name: str) -> Any:
            if not (scan and scan.popleft() == name):
                scan.clear()
                consulted.variables.add(name)
            return super().__getitem__(name)

    class Finder:
        def find_spec(self, name: str, *_: object) -> None:
            consulted.packages.add(_normalized(name.partition(".")[0]))

        def find_distributions(self, context: DistributionFinder.Context) -> tuple[()]:
            consulted.packages.add(_normalized(context.name or ""))
            return ()

    finder: Any = Finder()
    sys.meta_path.insert(0, finder)
    os.environ.__class__ = Environ
    try:
        yield consulted
    finally:
        os.environ.__class__ = plain
        sys.meta_path.remove(finder)
        consulted.packages.update(_normalized(name.partition(".")[0]) for name in list(sys.modules))


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
