"""How a process ended, in words."""

import signal


def describe_exit(code: int | None) -> str:
    """`code` is negative for a signal, and None where the fork server did not live to tell."""
    if code is None:
        return "the device's fork server died"
    if code >= 0:
        return f"the process exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = ", as happens when a machine runs out of memory" if -code == signal.SIGKILL else ""
    return f"the process was killed by {name}{hint}"
