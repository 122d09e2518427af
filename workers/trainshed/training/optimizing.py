"""The optimizer, with its schedules, clipping and loss scaling."""

from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
from torch import nn

from trainshed.components.base import OptimizerPlan
from trainshed.training.kernels import fast_paths_allowed, flushing_denormals
from trainshed.training.packing import copied
from trainshed.training.sync.base import Sync
from trainshed_core.config import JobConfig

_STATE_SHAPING_OPTIONS = ("amsgrad", "centered", "momentum")
"""Options of torch's optimizers that add state when they are on."""


class OptimizerStep:
    def __init__(self, plan: OptimizerPlan, sync: Sync, config: JobConfig) -> None:
        self._plan = plan
        self._sync = sync
        self._groups = [
            {name: part for name in group.names if (part := sync.optimized(name)) is not None}
            for group in plan.groups
        ]
        self.optimizer = plan.create([{"params": list(group.values())} for group in self._groups])
        self._scale = 1.0
        quick = sync.group.device.type == "cpu" and fast_paths_allowed()
        self._arithmetic = flushing_denormals if quick else nullcontext
        self._scaler = torch.amp.GradScaler(
            sync.group.device.type, enabled=config.precision == "fp16"
        )
        # The scaler sets itself up on first use, and a rank that has no rows never uses it.
        self._scaler.scale(torch.zeros((), device=sync.group.device))

    def clear_gradients(self) -> None:
        for parameter in self._sync.parameters.values():
            parameter.grad = None

    def backward(self, objective: torch.Tensor) -> None:
        self._scaler.scale(objective).backward()
        # Autograd may only mark a gradient as zero or conjugated. Fused optimizers and shared
        # memory need its values.
        for parameter in self._sync.parameters.values():
            grad = parameter.grad
            if grad is not None and (grad._is_zerotensor() or grad.is_conj() or grad.is_neg()):
                parameter.grad = grad.clone()

    def unscale(self) -> None:
        self._scaler.unscale_(self.optimizer)

    def schedule(self, iteration: int, scale: float) -> dict[str, float]:
        """Set the rates of the update at `iteration`, and return them by series."""
        rates = {}
        for planned, group in zip(self._plan.groups, self.optimizer.param_groups, strict=False):
            if planned.learning_rate is not None:
                group["lr"] = planned.learning_rate(iteration) * scale
            elif group.get("lr") is not None:
                group["lr"] = self._rescaled(group, scale)
            if planned.weight_decay is not None:
                group["weight_decay"] = planned.weight_decay(iteration)
            if group.get("lr") is not None:
                rates[planned.series] = group["lr"]
        self._scale = scale
        return rates

    def _rescaled(self, group: dict[str, Any], scale: float) -> Any:
        """A rate that the config leaves alone may be driven by a listener, so only rescale it."""
        if scale == self._scale:
            return group["lr"]
        if self._scale:
            group["unscaled_lr"] = group["lr"] / self._scale
        return group["unscaled_lr"] * scale

    def step(self) -> float:
        """Returns the seconds that went on passing the new weights around."""
        plan, scaler = self._plan, self._scaler
        if plan.clip_value is not None or plan.clip_norm is not None:
            self._clip()
        self._sync.before_step()
        if scaler.is_enabled() and scaler._found_inf_per_device(self.optimizer):
            scaler.step(self.optimizer)
            scaler.update()
        else:
            with self._arithmetic():
                self.optimizer.step()
            if scaler.is_enabled():  # No backward pass made a gradient, so none was scaled.
                scaler.update(scaler.get_scale())
        stepped = perf_counter()
        self._sync.after_step()
        return perf_counter() - stepped

    @torch.no_grad()
    def _clip(self) -> None:
        values = []
        for parameter in self._sync.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
                values.append(parameter.grad.values())
            elif parameter.grad is not None:
                values.append(parameter.grad)
        if values and (limit := self._plan.clip_value) is not None:
            for value in values:
                value.clamp_(-limit, limit)
        if values and (limit := self._plan.clip_norm) is not None:
            norm = nn.utils.get_total_norm(values)
            torch._foreach_mul_(values, (limit / (norm + 1e-6)).clamp(max=1.0))

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call it. On rank 0 it is whole, and a copy."""
        saved = self.optimizer.state_dict()
        names = dict(enumerate(self._names()))
        state = {name: saved["state"][i] for i, name in names.items() if i in saved["state"]}
        rest = {
            "options": [
                {key: value for key, value in group.items() if key != "params" and _is_data(value)}
                for group in saved["param_groups"]
            ],
            # An optimizer of the job's own may keep state that belongs to no parameter.
            "shared": {key: value for key, value in saved["state"].items() if key not in names},
            "more": {k: v for k, v in saved.items() if k not in ("state", "param_groups")},
        }
        return {
            "kind": self._kind(),
            "state": self._sync.whole_state(state),
            "scale": self._scale,
            "scaler": self._scaler.state_dict(),
            **copied(rest, "the optimizer's state_dict()"),
        }

    def load_state_dict(self, saved: dict[str, Any], *, fork: bool) -> None:
        """A fork keeps its own options, and takes the state only if that fits its optimizer."""
        if self._scaler.is_enabled() and saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
        if fork and saved["kind"] != self._kind():
            return
        mine = self.optimizer.state_dict() | saved["more"]
        mine["state"] |= saved["shared"]
        for index, name in enumerate(self._names()):
            if name in saved["state"]:
                entries = saved["state"][name].items()
                mine["state"][index] = {key: self._own(name, value) for key, value in entries}
        if not fork:
            self._scale = saved["scale"]
            for group, options in zip(mine["param_groups"], saved["options"], strict=True):
                # Which kernels to use depends on this attempt's devices.
                group |= {k: v for k, v in options.items() if k not in ("fused", "foreach")}
        self.optimizer.load_state_dict(mine)

    def _own(self, name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.ndim and value.shape == self._sync.parameters[name].shape:
            value = self._sync.own_part(name, value)
        return value.clone()

    def _names(self) -> list[str]:
        """The parameters' names in the optimizer's order. A factory may have regrouped them."""
        names = {part: name for group in self._groups for name, part in group.items()}
        return [names[part] for group in self.optimizer.param_groups for part in group["params"]]

    def _kind(self) -> list[str]:
        on = [key for key in _STATE_SHAPING_OPTIONS if self.optimizer.defaults.get(key)]
        return [type(self.optimizer).__name__, *on]


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    return value is None or isinstance(value, bool | int | float | str | torch.Tensor)
