"""A torch optimizer whose groups follow the model and the config's schedules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainshed.components.base import OptimizerPlan, ParameterGroup
from trainshed.components.optimizers import prepare_state
from trainshed.training.optimizer_parts import still_sharing, wrapped_by
from trainshed.training.packing import copied
from trainshed.training.reducers.base import Parameters, Reducer
from trainshed.training.schedules import KEYS, Group, GroupSchedule
from trainshed.training.tensors import Rows, as_tensor, is_ordinary, laid_out_like
from trainshed_core.errors import JobError

_STATE_SHAPING_OPTIONS = ("amsgrad", "centered", "momentum")
"""Options of torch's optimizers that add state when they are on."""
_KERNEL_OPTIONS = ("fused", "foreach")
"""These depend on the attempt's devices, so a checkpoint's are not taken."""


class ParameterGroups:
    """The optimizer starts with the parameters that require gradients.

    One that is unfrozen later joins the group that it would have had. Job code may instead give it
    a group of its own, with `add_param_group`.
    """

    def __init__(
        self, plan: OptimizerPlan, parameters: Parameters, reducer: Reducer, *, fuse: bool
    ) -> None:
        """`parameters` has all of the job's, and `reducer` those that this optimizer trains."""
        self._plan, self._fuse = plan, fuse
        self._names: dict[Tensor, str] = {}
        self._offered = dict(reducer.parameters)
        self.frozen = [parameters[name] for name in plan.names if name not in self._offered]
        """Those that would be this optimizer's, and have never required a gradient."""
        self.optimizer, self._schedules, self._members = self._create(
            {name: reducer.optimized(name) for name in self._offered}
        )
        self._first_options = [_options(group) for group in self.optimizer.param_groups]
        self._held = self._identities()
        self._scale = 1.0

    def _create(
        self, tensors: Mapping[str, Tensor | None]
    ) -> tuple[torch.optim.Optimizer, list[GroupSchedule], list[list[str]]]:
        """An optimizer of these, each group's schedule, and the names of its parameters."""
        plan = self._plan
        self._names |= {tensor: name for name, tensor in tensors.items() if tensor is not None}
        given = [
            names for each in plan.groups if (names := [n for n in each.names if n in tensors])
        ]
        optimizer = plan.create(
            [{name: part for name in g if (part := tensors[name]) is not None} for g in given],
            [plan.group_of(names[0]) for names in given],
            self._fuse,
        )
        groups = optimizer.param_groups
        members = given if plan.built_in else [self._names_in(group) for group in groups]
        planned = [self._planned(names) for names in members]
        _expect_one_value_each(groups, planned, plan)
        pairs = zip(groups, planned, strict=True)
        return optimizer, [GroupSchedule(g, p, g.keys(), plan.field) for g, p in pairs], members

    def _names_in(self, group: Group) -> list[str]:
        if not all(tensor in self._names for tensor in group["params"]):
            raise JobError(
                f"{self._plan.field}: it holds a tensor that is a parameter of neither the model "
                "nor the loss, so no checkpoint would keep it; make it a parameter of the model"
            )
        return [self._names[tensor] for tensor in group["params"]]

    def _planned(self, names: list[str]) -> ParameterGroup:
        found = {self._plan.group_of(name): name for name in names} or {self._plan.groups[0]: ""}
        if len(found) > 1:
            first, second, *_ = found.values()
            raise JobError(
                f'{self._plan.field}: "{first}" and "{second}" have schedules of their own, and '
                "job code has put them in one parameter group; keep them apart"
            )
        return next(iter(found))

    def _identities(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]

    def has_changed(self) -> bool:
        """Whether job code has unfrozen a parameter, or changed the groups."""
        return self.has_thawed() or self._identities() != self._held

    def has_thawed(self) -> bool:
        return any(parameter.requires_grad for parameter in self.frozen)

    def follow(self, parameters: Parameters) -> Parameters:
        """Take in what job code has changed. Returns the parameters whose gradients count."""
        groups = self.optimizer.param_groups
        names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        for group in groups:
            for gone in {p for p in group["params"] if p in self._names and p not in names}:
                group["params"][:] = [p for p in group["params"] if p is not gone]
                self.optimizer.state.pop(gone, None)
        self._names = names
        if len(groups) < len(self._schedules):
            self._schedules = []
        for group in groups[len(self._schedules) :]:
            self._schedules.append(self._schedule_of_added(group))

        held = {tensor for group in groups for tensor in group["params"]}
        waiting = [p for p in self.frozen if p in names and p not in held]
        self.frozen = [p for p in waiting if not p.requires_grad]
        if thawed := {names[p]: p for p in waiting if p.requires_grad}:
            self._adopt(thawed)
        prepare_state(self.optimizer)
        self._members = [self._names_in(group) for group in groups]
        self._held = self._identities()
        wanted = {*self._offered.values(), *held}
        return {name: parameter for name, parameter in parameters.items() if parameter in wanted}

    def _schedule_of_added(self, group: Group) -> GroupSchedule:
        """A group that job code added follows the config, except in values that it was given."""
        names, defaults = self._names_in(group), self.optimizer.defaults
        follows = [key for key in KEYS if key in group and group[key] == defaults.get(key)]
        planned = self._plan.group_of(names[0]) if names else self._plan.groups[0]
        return GroupSchedule(group, planned, follows, self._plan.field)

    def _adopt(self, thawed: Parameters) -> None:
        """A second optimizer, made of just these, shows which groups they would have had."""
        self._offered |= thawed
        trial, schedules, _ = self._create(thawed)
        self.optimizer.state.update(trial.state)
        # Groups that were added later have no first options, and get no further parameters.
        known = [(s.planned, o) for s, o in zip(self._schedules, self._first_options, strict=False)]
        for group, schedule in zip(trial.param_groups, schedules, strict=True):
            if (key := (schedule.planned, _options(group))) in known:
                self.optimizer.param_groups[known.index(key)]["params"] += group["params"]
            elif group["params"]:
                schedule.apply(group, 0, self._scale, 1.0)
                self.optimizer.add_param_group(group)
                self._schedules.append(schedule)

    def schedule(self, iteration: int, scale: float) -> None:
        """Set the rates of the update at `iteration`."""
        for group, schedule in zip(self.optimizer.param_groups, self._schedules, strict=False):
            schedule.apply(group, iteration, scale, self._scale)
        self._scale = scale

    def rates_used(self) -> dict[str, float]:
        """Call after an update, for its rates by series."""
        rates: dict[str, float] = {}
        pairs = zip(self.optimizer.param_groups, self._schedules, strict=False)
        for index, (group, schedule) in enumerate(pairs):
            schedule.note_used(group)
            if group.get("lr") is not None:
                series, rate = schedule.planned.series, float(group["lr"])
                if rates.setdefault(series, rate) != rate and schedule.has_own_rate:
                    rates[f"{series}/group {index}"] = rate
        return rates

    def fuse_where_sound(self) -> None:
        """On a CPU, fused kernels take every tensor for contiguous. Job code may make others."""
        if not (self._plan.built_in and self.optimizer.defaults.get("fused")):
            return
        state = self.optimizer.state
        for group in self.optimizer.param_groups:
            group["fused"] = all(
                tensor.layout == torch.strided and tensor.is_contiguous()
                for p in group["params"]
                if p.grad is not None
                for tensor in (p, p.grad, *state.get(p, {}).values())
                if isinstance(tensor, Tensor)
            )

    def state_dict(self, reducer: Reducer) -> dict[str, Any]:
        """Every rank must call it. On rank 0 it is whole."""
        saved = self.optimizer.state_dict()
        names = dict(enumerate(self._names_in_order()))
        state = {name: saved["state"][i] for i, name in names.items() if i in saved["state"]}
        rest = {
            "options": [_options(group) for group in saved["param_groups"]],
            "members": self._members,
            "schedules": [schedule.state_dict() for schedule in self._schedules],
            # An optimizer of the job's own may keep state that belongs to no parameter.
            "shared": {key: value for key, value in saved["state"].items() if key not in names},
            "more": {k: v for k, v in saved.items() if k not in ("state", "param_groups")},
        }
        return {
            "kind": self._kind(),
            "state": reducer.gather_state(state),
            "wrapped": {
                key: reducer.gather_state(
                    {self._names[p]: x for p, x in inner.state.items() if p in self._names}
                )
                for key, inner in wrapped_by(self.optimizer).items()
                if inner.state is not self.optimizer.state
            },
            "scale": self._scale,
            **copied(rest, "the optimizer's state_dict()"),
        }

    def regroup(self, saved: dict[str, Any], parameters: Parameters) -> None:
        """Make the groups those of a checkpoint. `follow` must be called next."""
        groups = self.optimizer.param_groups
        if saved["members"] is None or saved["members"] == self._members:
            return
        for group in groups:
            group["params"].clear()
        del groups[len(saved["members"]) :]
        for index, names in enumerate(saved["members"]):
            if index == len(groups):
                self.optimizer.add_param_group({"params": [parameters[name] for name in names]})
            else:
                groups[index]["params"] += [parameters[name] for name in names]

    def load_state_dict(self, saved: dict[str, Any], reducer: Reducer, *, fork: bool) -> None:
        """A fork keeps its own options, and takes the state only if that fits its optimizer."""
        if fork and saved["kind"] != self._kind():
            return
        mine = self.optimizer.state_dict() | saved["more"]
        mine["state"] |= saved["shared"]
        mine["state"] |= self._by_index(self.optimizer, saved["state"], reducer)
        if not fork:
            self._scale = saved["scale"]
            for group, options in zip(mine["param_groups"], saved["options"], strict=True):
                group |= options
                group |= {k: v for k, v in self.optimizer.defaults.items() if k in _KERNEL_OPTIONS}
            for schedule, state in zip(self._schedules, saved["schedules"], strict=True):
                schedule.load_state_dict(state)
        wrapped = wrapped_by(self.optimizer)
        with still_sharing([*wrapped.values(), self.optimizer] if wrapped else []):
            for key in wrapped.keys() & saved.get("wrapped", {}).keys():
                state = self._by_index(wrapped[key], saved["wrapped"][key], reducer)
                wrapped[key].load_state_dict(wrapped[key].state_dict() | {"state": state})
            self.optimizer.load_state_dict(mine)

    def _by_index(
        self, optimizer: torch.optim.Optimizer, state: dict[str, Any], reducer: Reducer
    ) -> dict[int, Any]:
        """This rank's part of a stored state, numbered as in that optimizer's `state_dict`."""
        names = [self._names.get(p) for group in optimizer.param_groups for p in group["params"]]
        return {
            index: {key: _localizer(name, reducer)(x) for key, x in state[name].items()}
            for index, name in enumerate(names)
            if name is not None and name in state
        }

    def _names_in_order(self) -> list[str]:
        return [name for group in self.optimizer.param_groups for name in self._names_in(group)]

    def _kind(self) -> list[str]:
        on = [key for key in _STATE_SHAPING_OPTIONS if self.optimizer.defaults.get(key)]
        return [type(self.optimizer).__name__, *on]


def _localizer(name: str, reducer: Reducer) -> Callable[[Any], Any]:
    """What turns a stored entry of a parameter's state into this rank's own copy of its part."""
    parameter = reducer.parameters[name]

    def local(value: Any) -> Any:
        if not isinstance(value, Rows):
            return copied(value, name)
        if not value.shape or value.shape != parameter.shape:
            return as_tensor(value).clone()
        part = reducer.local_shard(name, value)
        whole = is_ordinary(part) and part.shape == parameter.shape
        return laid_out_like(parameter, part) if whole else part

    return local


def _expect_one_value_each(
    groups: list[Group], planned: list[ParameterGroup], plan: OptimizerPlan
) -> None:
    """A schedule would wipe out the differences that a factory has made between its groups."""
    for key, config_key in KEYS.items():
        values: dict[ParameterGroup, Any] = {}
        for group, each in zip(groups, planned, strict=True):
            if each.schedule(key) and values.setdefault(each, group.get(key)) != group.get(key):
                raise JobError(
                    f'{plan.field}.{config_key}: the factory gave its groups different "{key}" '
                    f"values, which this would overwrite; leave out `{config_key}`, and pass it to "
                    "the factory in `args`"
                )


def _options(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params" and _is_data(value)}


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_data, value))
    return value is None or isinstance(value, bool | int | float | str | Tensor)
