"""Which modules train, and which are in eval mode."""

from collections.abc import Collection
from typing import Any

from torch import nn

from trainshed.components.globs import matching
from trainshed_core.config import JobConfig


class Modes:
    """Each epoch starts from the same modes, and each validation gives back those that it found."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._at_epoch_start = in_eval_mode(model)
        self._before_validation: list[str] | None = None

    def keep_for_all_epochs(self) -> None:
        """Call after `on_train_start`. An `eval()` of the whole model there was only for a look."""
        if self._model.training:
            self._at_epoch_start = in_eval_mode(self._model)

    def start_epoch(self) -> None:
        """Undo what hooks have changed, except where they have unfrozen a part to train it."""
        modules = dict(self._model.named_modules())
        thawed = [
            f"{name}."
            for name in self._at_epoch_start
            if name in modules and modules[name].training and _has_trained_weights(modules[name])
        ]
        self._at_epoch_start = [
            name for name in self._at_epoch_start if not f"{name}.".startswith(tuple(thawed))
        ]
        set_modes(self._model, self._at_epoch_start)

    def start_validation(self) -> None:
        if self._before_validation is None:
            self._before_validation = in_eval_mode(self._model)
            self._model.eval()

    def end_validation(self) -> None:
        assert self._before_validation is not None
        set_modes(self._model, self._before_validation)
        self._before_validation = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "now": in_eval_mode(self._model),
            "at_epoch_start": self._at_epoch_start,
            "before_validation": self._before_validation,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_epoch_start = state["at_epoch_start"]
        self._before_validation = state["before_validation"]
        # The weights are those of that moment, so what a module's own train() does is done.
        now = set(state["now"])
        for name, module in self._model.named_modules():
            module.training = name not in now


def in_eval_mode(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if not module.training]


def set_modes(model: nn.Module, evaluating: Collection[str]) -> None:
    """Put the named modules in eval mode and the others in training mode, by their own `train`."""
    evaluating = set(evaluating)
    for name, module in model.named_modules():
        if module.training == (name in evaluating):
            module.train(name not in evaluating)


def prepare_for_training(model: nn.Module, config: JobConfig) -> list[str]:
    """Apply `trainable` and call `train()`. Returns the parts that stay in eval mode."""
    if config.trainable is not None:
        _train_only(model, config.trainable)
    kept = _left_in_eval_mode(model)
    model.train()
    for name in kept:
        model.get_submodule(name).eval()
    if config.trainable is not None:
        for norm in _frozen_norms(model):
            norm.eval()
    return kept


def _has_trained_weights(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _left_in_eval_mode(module: nn.Module, prefix: str = "") -> list[str]:
    """The frozen parts in eval mode, and layers that were put in it apart from their parent.

    Other parts train: `from_pretrained` leaves a whole model in eval mode, whatever it is for.
    """
    if hasattr(module, "peft_config"):  # Its frozen layers and its adapters train as one.
        return [] if _has_trained_weights(module) or module.training else [prefix[:-1]]
    kept = []
    for name, child in module.named_children():
        frozen = next(child.parameters(), None) is not None and not _has_trained_weights(child)
        is_layer = next(child.children(), None) is None
        singled_out = module.training and (is_layer or not _has_trained_weights(child))
        if (frozen or singled_out) and not any(each.training for each in child.modules()):
            kept.append(prefix + name)
        else:
            kept += _left_in_eval_mode(child, f"{prefix}{name}.")
    return kept


def _train_only(model: nn.Module, patterns: list[str]) -> None:
    # A tied weight is trained if any of its names is asked for.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = list(parameters)
    wanted = [name for pattern in patterns for name in matching(pattern, names, "trainable")]
    model.requires_grad_(False)
    for name in wanted:
        parameters[name].requires_grad_(True)


def _frozen_norms(module: nn.Module, frozen_around: bool = False) -> list[nn.Module]:
    """The layers with running statistics that are frozen, or have no weights and are in one."""
    trained = [parameter.requires_grad for parameter in module.parameters()]
    frozen = not any(trained) if trained else frozen_around
    if hasattr(module, "running_mean"):
        return [module] if frozen else []
    return [norm for child in module.children() for norm in _frozen_norms(child, frozen)]
