"""Confines a process, and all that it starts, with Linux's Landlock.

It imports only the standard library, so that it can also run as a launcher that starts in
milliseconds: see `launcher`.
"""

import ctypes
import json
import os
import stat
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_DEVICE = 1 << 6 | 1 << 11
_TRUNCATE, _RESOLVE_UNIX = 1 << 14, 1 << 16
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _RESOLVE_UNIX
_RIGHTS_SINCE = {2: (1 << 14) - 1, 3: _TRUNCATE, 9: _RESOLVE_UNIX}
"""By version. Version 1 is of no use: it forbids moving a file to another folder."""
_SCOPE_ABSTRACT_SOCKETS, _SCOPE_SIGNALS = 1, 2
_SCOPES_SINCE = 6

_GAPS_BEFORE = {
    2: "has no usable Landlock, so a job can read and change all that the service can",
    3: "cannot keep a job from emptying files, signalling the service or using its Unix sockets",
    6: "cannot keep a job from signalling the service or using its Unix sockets",
    9: "cannot keep a job from the Unix sockets of Ray, a database or Docker",
}

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522
_CLONE_NEWNS = 0x20000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_SLAVE = 1, 32, 1 << 12, 1 << 14, 1 << 19


def version() -> int:
    """Of this kernel's Landlock. 0 where it has none, or it is turned off."""
    try:
        return _call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def gap() -> str | None:
    """What this kernel cannot keep a confined process from, if anything."""
    found = version()
    lacks = next((text for needed, text in _GAPS_BEFORE.items() if found < needed), None)
    return lacks and f"the kernel {lacks} (that takes Linux 7.1 with Landlock turned on)"


def confine(readable: Sequence[str], writable: Sequence[str], abstract_sockets: bool) -> None:
    """Keep this process to these files and folders, as far as the kernel can.

    It then has no capabilities, and can neither signal nor look into a process that it has not
    started. A path that is missing, or is a link, grants nothing.
    """
    # Landlock binds only the calling thread, and the others share its memory.
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise OSError("cannot confine a process that has several threads")
    found = version()
    handled = sum(rights for since, rights in _RIGHTS_SINCE.items() if found >= since)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if handled:
        scopes = _SCOPE_SIGNALS | (0 if abstract_sockets else _SCOPE_ABSTRACT_SOCKETS)
        attributes = struct.pack("QQQ", handled, 0, scopes if found >= _SCOPES_SINCE else 0)
        ruleset = _call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
        for path in readable:
            _allow(ruleset, path, _READ)
        for path in writable:
            _allow(ruleset, path, handled & ~_MAKE_DEVICE)
        if _kernel_settings_are_safe():  # CUDA does not start unless it can name its threads there.
            _allow(ruleset, "/proc", handled & (_WRITE_FILE | _TRUNCATE))
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))


@contextmanager
def launcher(
    command: Sequence[str], variables: Mapping[str, str], **confinement: Any
) -> Iterator[tuple[list[str], int]]:
    """A command that calls `confine` and becomes `command`, and a descriptor that it must inherit.

    Start it with no variables. It sets them afterwards, since some, like LD_PRELOAD, run code.
    """
    with os.fdopen(os.memfd_create("launch"), "w+") as plan:
        json.dump([command, dict(variables), confinement], plan)
        plan.seek(0)
        yield [sys.executable, "-IS", __file__, str(plan.fileno())], plan.fileno()


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISLNK(mode):
        rule = struct.pack("=Qi", rights if stat.S_ISDIR(mode) else rights & _OF_FILES, descriptor)
        with suppress(OSError):  # Some file systems take no rules, and so stay closed.
            _call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
    os.close(descriptor)


def _kernel_settings_are_safe() -> bool:
    """Root needs no capability to write them, so it gets a view of /proc with them read-only."""
    if not os.access("/proc/sys/kernel/core_pattern", os.W_OK):
        return True
    try:
        _call("unshare", _CLONE_NEWNS)
        _call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
        for entry in list(os.scandir(b"/proc")):
            if entry.name.isdigit() or entry.is_symlink():
                continue
            if entry.is_dir() or entry.stat().st_mode & stat.S_IWUSR:
                _call("mount", entry.path, entry.path, None, _MS_BIND, None)
                _call("mount", None, entry.path, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY, None)
    except OSError:
        return False
    return True


def _call(name: str, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(getattr(ctypes.CDLL(None, use_errno=True), name)(*words))) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def _main(descriptor: int) -> None:
    with os.fdopen(descriptor) as plan:
        command, variables, confinement = json.load(plan)
    confine(**confinement)
    os.execve(command[0], command, variables)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
