"""Notes in a checkpoint what `save_pretrained` would write beside the weights.

The service makes the folder from that note and the stored model, so no weight is stored twice.
"""

import copy
import json
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from trainshed.training.checkpoints.files import Weights, weights_of
from trainshed.training.checkpoints.loading import some_of
from trainshed_core.tensor_files import Pretrained


def describe_pretrained(model: nn.Module) -> Pretrained | None:
    """None unless the model is one of transformers or PEFT, or holds one. It reads no weight."""
    classes = ("transformers.modeling_utils", "PreTrainedModel"), ("peft", "PeftModel")
    kinds = tuple(getattr(sys.modules[m], name) for m, name in classes if m in sys.modules)
    found = (item for item in model.named_modules() if isinstance(item[1], kinds))
    if not kinds or (first := next(found, None)) is None:
        return None
    path, inner = first
    prefix = f"{path}." if path else ""
    if outside := [name for name, _ in model.named_parameters() if not name.startswith(prefix)]:
        return Pretrained(
            problem=f"its model has weights outside the {type(inner).__name__} in it, such as "
            f"{some_of(outside)}, and `from_pretrained` would load none of them"
        )
    try:
        describe = _adapter if getattr(inner, "peft_config", None) else _whole_model
        pretrained = describe(inner, weights_of(inner))
    except Exception as error:  # Whatever those libraries raise, training must go on.
        return Pretrained(problem=f"describing its model raised {type(error).__name__}: {error}")
    pretrained.names = {name: prefix + stored for name, stored in pretrained.names.items()}
    return pretrained


def _whole_model(model: Any, weights: Weights) -> Pretrained:
    config = copy.deepcopy(model.config)
    config.architectures = [_class_of(model).__name__]
    # The widest: `from_pretrained` converts to this type, and trained weights are kept in fp32.
    floats = (p.dtype for p in model.parameters() if p.is_floating_point())
    config.dtype = str(max(floats, key=lambda dtype: dtype.itemsize)).removeprefix("torch.")
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return Pretrained(files, names={name: name for name in weights.tensors})


def _adapter(model: Any, weights: Weights) -> Pretrained:
    peft = sys.modules["peft"]
    if len(model.peft_config) > 1:
        return Pretrained(problem=f"its model has the adapters {some_of(list(model.peft_config))}")
    [(adapter, config)] = model.peft_config.items()
    if config.is_prompt_learning:
        return Pretrained(problem="PEFT computes a learnt prompt, which the service cannot do")
    # PEFT picks and renames the adapter's tensors. Stand-ins keep it from gathering sharded ones.
    stand_ins = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in weights.by_every_name().items()
        if name not in weights.extras
    }
    stored = {tensor: weights.tied.get(name, name) for name, tensor in stand_ins.items()}
    picked = peft.get_peft_model_state_dict(model, stand_ins, adapter, save_embedding_layers=False)
    if computed := [name for name, tensor in picked.items() if tensor not in stored]:
        return Pretrained(problem=f"PEFT computes {some_of(computed)}, which the service cannot do")
    names = {name: stored[tensor] for name, tensor in picked.items()}

    # PEFT also loads weights of the base model, so those that are not as in the base go along.
    is_wrapped = isinstance(model, peft.PeftModel)
    base = model.get_base_model() if is_wrapped else model
    base_name = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    resized, taken = _resized_embeddings(base, base_name), set(names.values())
    for name, tensor in weights.tensors.items():
        if name not in taken and (tensor.requires_grad or tensor in resized):
            names[name] = name
    if not is_wrapped:
        names = {f"base_model.model.{name}": stored for name, stored in names.items()}

    values = config.to_dict() | {"inference_mode": True, "base_model_name_or_path": base_name}
    if config.task_type is None:  # `AutoPeftModel` then needs the class.
        kind = _class_of(base)
        values["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    text = json.dumps(values, indent=2, sort_keys=True, default=sorted)  # Sets become lists.
    return Pretrained({"adapter_config.json": text}, adapter=True, names=names)


def _resized_embeddings(base: Any, name: str | None) -> set[nn.Parameter]:
    """Those of a vocabulary that is not the base model's, by the copy that this node has of it."""
    if name and hasattr(getattr(base, "config", None), "vocab_size"):
        with suppress(OSError, ValueError):
            original = type(base.config).from_pretrained(name, local_files_only=True)
            if original.vocab_size != base.config.vocab_size:
                layers = filter(None, [base.get_input_embeddings(), base.get_output_embeddings()])
                return {parameter for layer in layers for parameter in layer.parameters()}
    return set()


def _class_of(model: nn.Module) -> type:
    """FSDP gives a model a class of its own making."""
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
