"""The scheduler's process: `python -m trainshed_service.scheduler LINK LIFELINE`."""

import asyncio
import logging
import socket
import sys
import threading
from pathlib import Path

from msgspec import msgpack

from trainshed_core.frames import frame, read_frame
from trainshed_core.lifeline import die_with_parent
from trainshed_service.errors import RayLost
from trainshed_service.scheduler import connection
from trainshed_service.scheduler.messages import Configure, Ended
from trainshed_service.settings import LOG_FORMAT, Settings


def main(link_fd: int, lifeline: int) -> None:
    die_with_parent(lifeline)
    logging.basicConfig(format=LOG_FORMAT)
    logging.getLogger("trainshed_service").setLevel(logging.INFO)
    link = socket.socket(fileno=link_fd)
    link.set_inheritable(False)
    with open(link_fd, "rb", buffering=0, closefd=False) as stream:
        configure = msgpack.decode(read_frame(stream) or b"", type=Configure)
    settings = Settings.model_validate_json(configure.settings)
    try:
        connection.connect(settings, Path(configure.ray_dir))
        # Ray reads its settings as it is imported, so not before `connect` has made them.
        from trainshed_service.scheduler.loop import run_scheduler

        # Not `asyncio.run`, which would wait for threads that are stuck in calls to a lost Ray.
        asyncio.new_event_loop().run_until_complete(
            run_scheduler(settings, configure.storage_probe, link.dup())
        )
        reason = "stopped"
    except RayLost as error:
        reason = str(error)
    except Exception as error:
        logging.exception("the scheduler failed")
        reason = f"the scheduler failed: {error}"
    link.sendall(frame(Ended(reason)))
    # The supervisor now kills this process and those below it, which it finds while we live.
    threading.Event().wait()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
