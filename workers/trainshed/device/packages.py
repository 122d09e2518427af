"""Installs a job's `environment.pip` over the node's own packages, once for each node and list.

Each list gets an empty virtual environment in the node's cache, which sees the node's packages.
pip therefore installs only what is missing there, and never removes anything of the node's.
"""

import asyncio
import hashlib
import json
import os
import re
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE

from trainshed.data.cache import fingerprint
from trainshed.data.files import locate
from trainshed.device.environment import search_path
from trainshed.device.fence import process_options
from trainshed.device.versions import node_folders
from trainshed_core.errors import JobError
from trainshed_core.launch import Fence
from trainshed_core.lifeline import die_with_parent
from trainshed_core.locks import locked

INSTALL_SECONDS = 1800
_FIELD = "environment.pip"
_KEPT = ("torch", "trainshed")
"""The node's torch is built for its GPUs, and all ranks of a job must have the same two."""


class Packages:
    """The packages that were installed for one list."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))

    @property
    def installed(self) -> bool:
        return (self.folder / "installed").exists()

    @property
    def names(self) -> set[str]:
        """Of their top-level modules and their distributions."""
        entries = (entry.name for entry in self.site.iterdir() if entry.name != "__pycache__")
        return {re.split(r"[-.]", entry)[0] for entry in entries}

    def activate(self) -> None:
        """Put them before the node's packages, in this process and those that it starts."""
        if str(self.site) not in sys.path:
            own = [sys.path.index(path) for path in node_folders() if path in sys.path]
            sys.path.insert(min(own, default=len(sys.path)), str(self.site))
        site.addsitedir(str(self.site))  # Which runs their .pth files.
        os.environ["PYTHONPATH"] = search_path(os.environ.get("PYTHONPATH"), str(self.site))
        os.environ["PATH"] = search_path(str(self.folder / "bin"), os.environ.get("PATH"))


async def install(
    pip: Sequence[str] | str, cache: Path, variables: Mapping[str, str], fence: Fence | None = None
) -> Packages:
    """`pip` is the config's value, with local paths for uploads. pip runs with `variables`."""
    if isinstance(pip, str):
        pip = os.path.expanduser(pip)  # noqa: PTH111
    # Any other file that a fenced job names is opened only inside its fence.
    if fence is None or _names_only_uploads(pip, Path(fence.uploads)):
        if isinstance(pip, str):
            pip = str((await asyncio.to_thread(locate, pip, _FIELD, cache)).path)
        packages, _ = await asyncio.to_thread(_plan, pip, cache, variables)
        if packages.installed:
            os.utime(packages.folder, follow_symlinks=False)
            return packages
    return Packages(cache / await _run_installer(pip, cache, variables, fence))


def _names_only_uploads(pip: Sequence[str] | str, uploads: Path) -> bool:
    paths = [pip] if isinstance(pip, str) else [line for line in pip if line.startswith("/")]
    return all(uploads in path.parents and ".." not in path.parts for path in map(Path, paths))


def _plan(
    pip: Sequence[str] | str, cache: Path, variables: Mapping[str, str]
) -> tuple[Packages, list[str]]:
    """Where the packages belong, and pip's arguments."""
    lines = [str(locate(pip, _FIELD, cache).path)] if isinstance(pip, str) else list(pip)
    files = lines if isinstance(pip, str) else [line for line in lines if _is_requirements(line)]
    packages = Packages(cache / f"packages-{_key(lines, files, variables)}")
    return packages, [f"-r{line}" if line in files else line for line in lines]


def _is_requirements(line: str) -> bool:
    return line.startswith("/") and line.endswith(".txt")


def _key(lines: list[str], files: list[str], variables: Mapping[str, str]) -> str:
    """Changes with the list, the files that it names, pip's settings and the node's packages."""

    def identity(line: str) -> object:
        if line in files:
            try:
                return Path(line).read_bytes()
            except OSError as error:
                raise JobError(f"environment.pip: cannot read {line}: {error.strerror}") from None
        return fingerprint(Path(line)) if line.startswith("/") and Path(line).exists() else line

    settings = sorted(item for item in variables.items() if item[0].startswith("PIP_"))
    node = [(folder, Path(folder).stat().st_mtime_ns) for folder in node_folders()]
    described = ascii([[*map(identity, lines)], settings, node, sys.version, socket.gethostname()])
    return hashlib.sha256(described.encode()).hexdigest()[:32]


async def _run_installer(
    pip: Sequence[str] | str, cache: Path, variables: Mapping[str, str], fence: Fence | None
) -> str:
    """Gives their folder's name. All that its process starts ends with this call."""
    theirs, lifeline = os.pipe()
    where = f"{_FIELD}: the packages could not be installed on {socket.gethostname()}"
    installer = [sys.executable, "-Pm", __name__, str(theirs), str(cache)]
    try:
        with process_options(installer, variables, [theirs], fence) as (command, options):
            process = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, **options
            )
        asked = process.communicate(json.dumps(pip).encode())
        answer, said = await asyncio.wait_for(asked, INSTALL_SECONDS)
    except TimeoutError:
        raise JobError(f"{where} within {INSTALL_SECONDS} s; check its way to the index") from None
    finally:
        os.close(lifeline)
        os.close(theirs)
    names = re.findall(rb"packages-[0-9a-f]{32}", answer)
    if process.returncode or not names:
        raise JobError("\n".join([where, *said.decode(errors="replace").splitlines()[-25:]]))
    return str(names[-1].decode())


def _build(packages: Packages, lines: list[str]) -> None:
    """Exits with a message where it fails."""
    folder = packages.folder
    shutil.rmtree(folder, ignore_errors=True)  # Left by an installer that was killed.
    venv.create(folder, symlinks=True, with_pip=find_spec("pip") is None)
    additions = (f"import site; site.addsitedir({path!a})\n" for path in node_folders())
    (packages.site / "_trainshed_node.pth").write_text("".join(additions))
    kept = [f"{name}=={d.version}" for name in _KEPT for d in [*distributions(name=name)][:1]]
    (folder / "kept.txt").write_text("\n".join(kept))
    # Paths may hold spaces, so they are arguments. Only a file can hold pip's per-line options.
    paths = [line for line in lines if line.startswith(("/", "-r/"))]
    listed = [line for line in lines if line not in paths]
    (folder / "listed.txt").write_text("\n".join(listed), encoding="utf-8-sig")
    command = ["bin/python", "-Pm", "pip", "install", "-c", "kept.txt", "-r", "listed.txt", *paths]
    options = ["--no-input", "--no-user", "--disable-pip-version-check", "--progress-bar=off"]
    # Compiling every module takes longer than importing the few that a job uses.
    options.append("--no-compile")
    done = subprocess.run([*command, *options], cwd=folder, stdout=PIPE)
    replaced = packages.names.intersection(_KEPT)
    if not (done.returncode or replaced):
        (folder / "installed").touch()
        return
    shutil.rmtree(folder, ignore_errors=True)
    said = done.stdout.decode(errors="replace").partition("The conflict is caused by:")[2]
    cause = said.partition("To fix this")[0].rstrip()
    if replaced or "(constraint)" in cause:
        cause += f"\nThe node has {' and '.join(kept)}, which a job cannot replace."
    sys.exit(cause.strip() or 1)


def _main(lifeline: int, cache: Path) -> None:
    die_with_parent(lifeline)
    try:
        packages, lines = _plan(json.load(sys.stdin), cache, os.environ)
    except JobError as error:
        sys.exit(str(error))
    workshop = packages.folder.with_suffix(".making")
    workshop.mkdir(exist_ok=True)
    os.utime(workshop)
    with locked(workshop / "lock"):
        if not packages.installed:
            _build(packages, lines)
    os.utime(packages.folder)
    print(packages.folder.name)


if __name__ == "__main__":
    _main(int(sys.argv[1]), Path(sys.argv[2]))
