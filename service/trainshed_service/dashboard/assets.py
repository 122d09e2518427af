"""The files that the browser loads, each read once."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from string import Template

STATIC = Path(__file__).with_name("static")
PLOTLY = "plotly.min.js"

# Not `mimetypes`, which follows the host's own tables: a browser refuses a module of another type.
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_MAP_STYLE_GUARD = re.compile(rb'document\.getElementById\("([0-9a-f]{64})"\)')


@dataclass(frozen=True)
class Asset:
    content: bytes
    media_type: str
    version: str
    """Part of its URL. It changes with the content, so a browser may keep the file for ever."""


def find_asset(name: str) -> Asset | None:
    return _plotly() if name == PLOTLY else _own_files().get(name)


@cache
def page() -> Asset:
    """The one HTML page behind every view."""
    files, plotly = _own_files(), _plotly()
    root = f"/assets/{files['js/main.js'].version}"
    # Naming every module here saves the browser a round trip for each level of imports.
    links = [f'<link rel="stylesheet" href="{root}/{n}">' for n in files if n.endswith(".css")]
    links += [f'<link rel="modulepreload" href="{root}/{n}">' for n in files if n.startswith("js/")]
    # plotly.js adds an inline style sheet for maps unless an element has that sheet's id. The
    # Content-Security-Policy would refuse it with an error, and the dashboard draws no maps.
    links += [f'<meta id="{id_.decode()}">' for id_ in _MAP_STYLE_GUARD.findall(plotly.content)]
    template = Template((STATIC / "index.html").read_text(encoding="utf-8"))
    html = template.substitute(
        root=root, plotly=f"/assets/{plotly.version}/{PLOTLY}", links="\n".join(links)
    ).encode()
    return Asset(html, "text/html", _digest([html]))


@cache
def _own_files() -> dict[str, Asset]:
    """They share one version, which lets modules import each other by relative paths."""
    paths = sorted(path for path in STATIC.rglob("*") if path.suffix in _MEDIA_TYPES)
    contents = {path: path.read_bytes() for path in paths}
    version = _digest(contents.values())
    return {
        path.relative_to(STATIC).as_posix(): Asset(content, _MEDIA_TYPES[path.suffix], version)
        for path, content in contents.items()
    }


@cache
def _plotly() -> Asset:
    # Importing the package would cost the service time and memory, and only this file is needed.
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the dashboard needs the package `plotly`; install it with pip")
    content = (Path(spec.origin).with_name("package_data") / PLOTLY).read_bytes()
    return Asset(content, _MEDIA_TYPES[".js"], _digest([content]))


def _digest(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(contents)).hexdigest()[:12]
