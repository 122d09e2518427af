"""The layout of a checkpoint's state, and the way there from earlier ones."""

from typing import Any

from trainshed.components.optimizers import SOLE_OPTIMIZER
from trainshed_core.errors import JobError

FORMAT = 2
"""The state is a mapping of:

format, seed
recipe      the parts of the config that decide whether a fork may take `module_state` and `step`
extras      what the delivered model's `state_dict` has beside dense tensors
training    the same of the model that trains
shared      by name, the state of each object that is the same on all ranks
ranks       for rank 0, by name, the state of its own objects; the others have a file each
"""


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    if state["format"] > FORMAT:
        raise JobError("a newer Trainshed wrote this checkpoint; upgrade the worker nodes")
    return _from_format_1(state) if state["format"] == 1 else state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    train_state = {key: x for key, x in state["position"].items() if key != "stopped_early"}
    optimizer = state["optimizer"]
    schedules = [
        {"scheduled": {}, "used": {}, "unscaled_rate": options.pop("unscaled_lr", None)}
        for options in optimizer["options"]
    ]
    optimizer |= {"members": None, "schedules": schedules}
    return {
        "format": FORMAT,
        "seed": state["seed"],
        "recipe": None,
        "extras": state["extras"],
        "training": state["extras"],
        "shared": {"train_state": train_state, "optimizers": {SOLE_OPTIMIZER: optimizer}},
        "ranks": [
            {
                "generators": rank["random"],
                "series": rank["series"],
                "hooks": {key: rank[key] for key in ("listeners", "local_losses")},
            }
            for rank in state["ranks"]
        ],
    }
