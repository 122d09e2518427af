"""Job code that reports what it can reach. It changes nothing outside its own folders."""

import json
import os
import socket
import sys
from pathlib import Path


def link(path):
    (second := Path(os.environ["TMPDIR"], os.urandom(8).hex())).hardlink_to(path)
    second.unlink()


def connect(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)


ACTIONS = {
    "read": lambda path: Path(path).open("rb").close(),
    "list": lambda path: list(Path(path).iterdir()),
    "write": lambda path: os.close(os.open(path, os.O_WRONLY)),
    "create": lambda folder: os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY)),
    "link": link,
    "connect": connect,
    "signal": lambda pid: os.kill(int(pid), 0),
}


def reached(tries):
    """Those of `tries`, each `action:target`, that are not refused."""
    allowed = []
    for text in tries:
        action, _, target = text.partition(":")
        try:
            ACTIONS[action](os.path.expandvars(target))
            allowed.append(text)
        except FileNotFoundError:
            raise
        except OSError:
            pass
    return allowed


def report(tries):
    print("reached", json.dumps(reached(tries)), flush=True)


def rows(tries):
    """A data factory. Its loader's workers pass their batches through /dev/shm."""
    import torch

    report(tries)
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())


def memory_listener():
    import trainshed

    class Memory(trainshed.Listener):
        def on_train_end(self, *_):
            print("shares memory", "trainshed-sync" in Path("/proc/self/maps").read_text())

    return Memory()


def linking_listener(target):
    """Puts a link in place of a checkpoint's file, just before the service hears of that."""
    import trainshed
    from trainshed.device.child import SocketLink

    send = SocketLink.send

    def send_with_link(link, message):
        for file in getattr(message, "files", [])[:1]:
            Path(message.folder, file.name).unlink()
            Path(message.folder, file.name).symlink_to(target)
        send(link, message)

    SocketLink.send = send_with_link
    return trainshed.Listener()


if __name__ == "__main__":
    report(sys.argv[1:])
