"""A script's own process: made to look freshly started, it runs the script as `__main__`."""

import builtins
import gc
import importlib.util
import io
import os
import re
import sys
import traceback
from functools import wraps
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist
from msgspec import structs

from trainshed.script import calls, exiting
from trainshed.script.channel import Channel
from trainshed.script.folder import WorkingCopy
from trainshed.script.peers import torchrun_variables
from trainshed.script.session import Session
from trainshed.torch_private import use_agent_store_only_at
from trainshed.training.failure import failure, is_out_of_memory
from trainshed.usercode import add_relative_pythonpath
from trainshed_core.config import JobConfig
from trainshed_core.config.script import Script
from trainshed_core.errors import JobError
from trainshed_core.protocol import AttemptSpec, Failed, Rendezvous

_NEVER_SHADOWED = ("__main__", "trainshed", "trainshed_core")
_BAD_USAGE = 2
"""The exit code with which argparse and its like reject arguments."""


def run_program(
    spec: AttemptSpec,
    config: JobConfig,
    copy: WorkingCopy,
    channel: Channel,
    rendezvous: Rendezvous,
) -> NoReturn:
    """Call it in a new fork, whose output already leads to the supervisor."""
    assert config.script is not None
    os.chdir(copy.path)
    os.environ["PWD"] = str(copy.path)
    if config.script.torchrun:
        os.environ.update(torchrun_variables(spec, rendezvous))
        if spec.world_size == 1:  # It may be written for `python`, and choose a port itself.
            use_agent_store_only_at(rendezvous.port)
    _forget_the_parent(config)
    session = calls.session = Session(spec, config, channel, rendezvous)
    _guard_forks_and_exits(session, channel)
    _keep_process_groups()
    add_relative_pythonpath(copy.path)
    main = sys.modules["__main__"] = ModuleType("__main__")
    code = 0
    try:
        program = _load(config.script, main)
        sys.argv = [config.script.path or str(main.__file__), *copy.arguments()]
        exec(program, vars(main))
    except BaseException as error:
        if code := _exit_code(error):
            if calls.session is None:  # A fork of the script's own making.
                exiting.end_process(code)
            session.reporter.flush()
            may_be_misled = config.script.torchrun and (spec.world_size, spec.device) == (1, "cpu")
            channel.send(_failure(error, code, may_be_misled))
    if not code:  # A failed script's threads may never end, and its job must not wait for them.
        exiting.run_exit_handlers()
    exiting.flush_open_files()
    if calls.session:
        session.close(code)
    if not code:
        vars(main).clear()  # Closes what a flush does not complete, such as a gzip file.
        gc.collect()
    exiting.end_process(code)


def _forget_the_parent(config: JobConfig) -> None:
    """Undo what a script would otherwise share with every other fork of the warm process."""
    exiting.forget_exit_handlers()
    torch.default_generator.seed()
    np.random.seed()
    threads = os.environ.get("OMP_NUM_THREADS", "")
    is_given = threads.isdecimal() and int(threads) > 0
    torch.set_num_threads(int(threads) if is_given else config.devices.cpus_per_device)


def _guard_forks_and_exits(session: Session, channel: Channel) -> None:
    def in_a_fork() -> None:
        calls.session = None
        channel.script_end.close()

    def flush_and_exit(status: int) -> NoReturn:
        if calls.session:
            session.close(status)
        exit_now(status)

    os.register_at_fork(after_in_child=in_a_fork)
    # Distributed scripts often end this way, to skip a teardown that may hang.
    exit_now, os._exit = os._exit, flush_and_exit


def _keep_process_groups() -> None:
    """Hold on to a group that the script destroys, until the process ends.

    Otherwise DDP may be the last to hold it. Its destructor then joins gloo's threads without
    giving up the GIL, which one of them may need: a finished script would hang for good.
    """
    destroy, kept = dist.destroy_process_group, []

    @wraps(destroy)
    def destroy_and_keep(group: dist.ProcessGroup | None = None) -> None:
        kept.append(group or dist.group.WORLD)
        destroy(group)

    dist.destroy_process_group = destroy_and_keep


def _load(script: Script, main: ModuleType) -> CodeType:
    """Give `main` and `sys.path` what `python` would, and return the code to run."""
    vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
    if script.path is not None:
        file = Path(script.path).absolute()
        _import_first_from(file.resolve().parent)
        main.__file__, main.__loader__ = str(file), SourceFileLoader("__main__", str(file))
        with io.open_code(str(file)) as source:
            return compile(source.read(), file, "exec", dont_inherit=True)

    assert script.module is not None
    _import_first_from(Path.cwd())
    try:
        found = importlib.util.find_spec(script.module)
        if found and found.submodule_search_locations is not None:
            found = importlib.util.find_spec(f"{script.module}.__main__")
    except ModuleNotFoundError as error:
        if not f"{script.module}.".startswith(f"{error.name}."):
            raise
        found = None
    program = found and found.loader.get_code(found.name)  # type: ignore[union-attr]
    if found is None or not isinstance(program, CodeType):
        raise JobError(
            f'script.module: there is no module "{script.module}" to run, in `code` or installed'
        )
    main.__file__, main.__loader__, main.__spec__ = found.origin, found.loader, found
    main.__package__ = found.parent
    return program


def _import_first_from(folder: Path) -> None:
    """The script's neighbours hide modules of their names, even those that are loaded already."""
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    hidden = set()
    for name in {entry.stem for entry in folder.iterdir()} & sys.modules.keys():
        own = PathFinder.find_spec(name, [str(folder)])
        loaded = getattr(sys.modules[name], "__spec__", None)
        is_part_of_python = loaded is not None and loaded.origin in ("built-in", "frozen")
        if own and own.origin and not is_part_of_python and name not in _NEVER_SHADOWED:
            hidden.add(name)
    for name in [name for name in sys.modules if name.partition(".")[0] in hidden]:
        del sys.modules[name]


def _exit_code(error: BaseException) -> int:
    """Print what Python would for an error that ends a program, and give its exit code."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) % 256
        print(error.code, file=sys.stderr)
    else:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    return 1


def _failure(error: BaseException, code: int, may_be_misled: bool) -> Failed:
    """`may_be_misled` says that the script has torchrun's variables, and just one CPU device."""
    # These would only repeat; for the rest, a restart may get further.
    is_hopeless = isinstance(error, ImportError | SyntaxError) or code == _BAD_USAGE
    failed = failure(error, None, has_worked=not is_hopeless)
    if isinstance(error, SystemExit):
        # The supervisor knows the script's last words. A parser's frames would only bury them.
        frames = "" if code == _BAD_USAGE else failed.traceback
        return structs.replace(failed, message="", traceback=frames)
    if isinstance(error, ModuleNotFoundError):
        hint = "Add that module to `code`, or its package to `environment.pip`"
        return structs.replace(failed, message=f"{failed.message}. {hint}")
    if is_out_of_memory(error):  # The usual advice is for the built-in loop.
        said = "".join(traceback.format_exception_only(error)).strip()
        return structs.replace(failed, message=f"out of memory ({said})")
    if may_be_misled and re.search("cuda|nccl", str(error), re.IGNORECASE):
        hint = (
            "The job has no GPU. If the script wants one only because RANK is set, run it as "
            "`python` would: --set script.torchrun=false"
        )
        return structs.replace(failed, message=f"{failed.message.rstrip('.')}. {hint}", retry=False)
    return failed
