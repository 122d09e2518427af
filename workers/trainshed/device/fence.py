"""What a member's attempt may read and write on this node, and how its processes get fenced.

Landlock can only allow a folder with all that is below it. So to hide a path, each folder above it
is left out, and that folder's other entries are allowed one by one.
"""

import os
import site
import socket
import stat
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from trainshed_core import landlock
from trainshed_core.errors import JobError
from trainshed_core.launch import ACCEPT_GAPS, Fence, FencePolicy, Folders, Launch

_DEVICES = (
    *("null", "zero", "full", "random", "urandom", "shm"),
    *("nvidia*", "gdrdrv", "infiniband", "dri", "kfd", "dxg"),
)
"""No disks, which root may read, and no terminals, which may be the operator's."""
_ALWAYS_HIDDEN = ("/dev", "/run/secrets", "/run/credentials")
_MAX_TMPDIR_BYTES = 70
"""multiprocessing puts its sockets below TMPDIR, and a socket's path holds only 107 bytes."""


def fence_problem() -> str | None:
    """Why a member's job cannot be wholly fenced on this node. It runs in a worker of Ray."""
    if os.environ.get("RAY_AUTH_MODE") != "token":
        return "Ray asks for no token, so a job can run tasks outside its fence"
    return landlock.gap()


def plan_fence(launch: Launch, node: Path, secret_names: Iterable[str]) -> Fence:
    """Raises JobError where the launch's policy does not let the attempt run here."""
    spec, policy = launch.spec, launch.policy
    assert policy is not None
    _check_secrets(secret_names, policy)
    problem = fence_problem()
    gap = problem and f"on {socket.gethostname()}, {problem}"
    if gap and not policy.accepts_gaps:
        raise JobError(f"a member's job must be fenced, but {gap}. {ACCEPT_GAPS}")

    cache_dir, work_dir = _real(spec.cache_dir), _real(spec.work_dir)
    for folder in (cache_dir, work_dir / ".tmp"):
        with suppress(FileExistsError):  # Another rank's code may have put anything there.
            folder.mkdir(parents=True)
    real_home = Path.home()
    in_home = _entries(real_home)
    secret = {*map(_real, [*policy.hidden, str(node), *_ALWAYS_HIDDEN, *_ray_paths()])}
    dotfiles = [real_home / ".ssh", *(path for path in in_home if path.name.startswith("."))]
    hidden = secret | {*map(_real, dotfiles)} | _private_settings()
    programs = _program_folders(secret)

    readable = [work_dir.parent, *_around([Path("/"), *programs], hidden)]
    devices = [path for pattern in _DEVICES for path in Path("/dev").glob(pattern)]
    shared = [*map(_real, devices), *map(_real, _outermost(policy.writable))]
    writable = [cache_dir, work_dir, _real(spec.artifact_dir), *_around(shared, hidden | programs)]
    return Fence(
        readable=[*map(str, readable)],
        writable=[*map(str, writable)],
        uploads=str(Path(spec.work_dir).with_name(Folders.UPLOADS)),
        # NCCL hands memory from rank to rank over them.
        abstract_sockets="," in launch.variables.get("CUDA_VISIBLE_DEVICES", ""),
        variables=_own_places(cache_dir / "home", work_dir / ".tmp"),
        home_links=[str(path) for path in in_home if not path.name.startswith(".")],
        gap=gap,
    )


def enter_fence(fence: Fence) -> None:
    """Fence this process, a new child of a fork server. Call it before any thread starts."""
    landlock.confine(**_confinement(fence))
    if fence.gap:
        print(f"trainshed: this job is not wholly fenced: {fence.gap}", file=sys.stderr, flush=True)
    os.environ.update(fence.variables)
    if len(os.fsencode(folder := fence.variables["TMPDIR"])) > _MAX_TMPDIR_BYTES:
        os.environ["TMPDIR"] = f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}"
    tempfile.tempdir = None
    home = Path(fence.variables["HOME"])
    home.mkdir(exist_ok=True)
    os.utime(home)  # It is an entry of the member's cache.
    for target in map(Path, fence.home_links):  # So that ~/data still leads to the data.
        with suppress(FileExistsError):
            (home / target.name).symlink_to(target)


@contextmanager
def process_options(
    command: Sequence[str],
    variables: Mapping[str, str],
    descriptors: Sequence[int],
    fence: Fence | None,
) -> Iterator[tuple[Sequence[str], dict[str, Any]]]:
    """The command and the options for `subprocess` that run `command`, inside `fence` if any."""
    if fence is None:
        yield command, {"env": variables, "pass_fds": descriptors}
        return
    with landlock.launcher(command, variables, **_confinement(fence)) as (launcher, plan):
        yield launcher, {"env": {}, "pass_fds": [*descriptors, plan], "cwd": "/"}


def _confinement(fence: Fence) -> dict[str, Any]:
    return {name: getattr(fence, name) for name in ("readable", "writable", "abstract_sockets")}


def _check_secrets(names: Iterable[str], policy: FencePolicy) -> None:
    """Any other variable of the worker may open the storage or the database."""
    for name in names:
        if name not in policy.secrets:
            raise JobError(
                f"environment.secrets: {name} is not open to members' jobs; "
                "ask an admin to list it in TRAINSHED_MEMBER_SECRETS"
            )


def _own_places(home: Path, temporary: Path) -> dict[str, str]:
    """Libraries keep code in their caches, so a member's must be apart from everybody else's."""
    below_home = {
        "XDG_CACHE_HOME": ".cache",
        "XDG_CONFIG_HOME": ".config",
        "TORCHINDUCTOR_CACHE_DIR": ".cache/torchinductor",
        "TRITON_CACHE_DIR": ".cache/triton",
    }
    places = {name: str(home / below) for name, below in below_home.items()}
    places |= {"HOME": str(home), "TMPDIR": str(temporary)}
    return places | ({"PYTHONUSERBASE": site.getuserbase()} if site.ENABLE_USER_SITE else {})


def _ray_paths() -> list[str]:
    """Its token, and the folder of its logs and sockets."""
    folder = f"{os.environ.get('RAY_TMPDIR') or tempfile.gettempdir()}/ray"
    return [folder, *filter(None, [os.environ.get("RAY_AUTH_TOKEN_PATH")])]


def _program_folders(secret: Collection[Path]) -> set[Path]:
    """Those that unfenced code runs from. They stay readable below a hidden folder."""
    # Ray puts folders of its own on the path.
    searched = map(_real, filter(None, [*sys.path, *os.get_exec_path()]))
    found = {path for path in searched if not any(map(path.is_relative_to, secret))}
    ours = [str(Path(__file__).parents[1]), str(Path(landlock.__file__).parent)]
    return found | {*map(_real, [sys.prefix, sys.base_prefix, *ours])}


@cache
def _private_settings() -> frozenset[Path]:
    """What only the service's user may read in /etc, such as host keys where that is root."""
    found, pending = set(), [Path("/etc")]
    while pending:
        for path in _entries(pending.pop()):
            with suppress(OSError):
                mode = path.lstat().st_mode
                if not mode & stat.S_IROTH and os.access(path, os.R_OK):
                    found.add(path)
                elif stat.S_ISDIR(mode):
                    pending.append(path)
    return frozenset(found)


def _around(roots: Iterable[Path], holes: Collection[Path]) -> list[str]:
    """Paths that cover `roots`, but for the `holes` below them."""
    left_out = {*map(str, holes)}
    above = {str(parent) for hole in holes for parent in hole.parents}
    covered, pending = [], [*map(str, roots)]
    while pending:
        if (path := pending.pop()) in left_out:
            continue
        if path not in above:
            covered.append(path)
            continue
        with suppress(OSError), os.scandir(path) as entries:
            pending += [entry.path for entry in entries if not entry.is_symlink()]
    return covered


def _outermost(folders: Collection[str]) -> list[str]:
    """A job could replace a folder inside another by a link to anywhere."""
    return [path for path in folders if not any(Path(f) in Path(path).parents for f in folders)]


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))
