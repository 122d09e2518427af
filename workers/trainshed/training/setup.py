"""Builds what every kind of job needs: its data, its model with first weights, and its code."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from trainshed.components.base import Loss
from trainshed.components.initializers import fills_of, initialize
from trainshed.components.losses import build_loss
from trainshed.components.models import build_model, recipe
from trainshed.data.base import BatchSource, Data, DataInfo
from trainshed.data.load import load_data
from trainshed.data.predictions import Predictions
from trainshed.generators import seed_all
from trainshed.listener import Listener
from trainshed.listeners.build import build_listeners
from trainshed.step import Step
from trainshed.task.resolver import TaskResolver
from trainshed.training.batches import Batches
from trainshed.training.checkpoints.loading import some_of
from trainshed.training.checkpoints.restorer import CheckpointRestorer
from trainshed.training.collectives import Collectives
from trainshed.training.forward import Forward, explained
from trainshed.training.materialize import MetaModel
from trainshed.training.modes import in_eval_mode, prepare_for_training, set_modes
from trainshed.training.modules import JobModules
from trainshed.training.observers import SharedObservers, share_observers
from trainshed.training.precision import Precision
from trainshed.training.reducers.fsdp import ShardedModel, check_loss
from trainshed.training.tensors import is_ordinary
from trainshed.training.validation import validates_itself
from trainshed.usercode import call_factory
from trainshed_core.config import JobConfig
from trainshed_core.errors import JobError


@dataclass(frozen=True, slots=True)
class Job:
    """What the config's factories and built-in components have made on this rank."""

    config: JobConfig
    data: Data
    modules: JobModules
    tasks: TaskResolver
    loss: Loss | None
    """None for inference."""
    precision: Precision
    listeners: list[Listener]
    step: Step | None
    sharded: ShardedModel | None
    observers: SharedObservers | None

    def batches(
        self, source: BatchSource | None, collectives: Collectives, *, training: bool = False
    ) -> Batches:
        in_lockstep = self.sharded is not None or self.observers is not None
        return Batches(source, self.config, collectives, training=training, in_lockstep=in_lockstep)

    def forward(self, device: torch.device) -> Forward:
        return Forward(
            self.modules.model,
            self.loss,
            self.tasks,
            self.config,
            self.precision,
            device,
            self.observers,
        )


def _shards(config: JobConfig, collectives: Collectives) -> bool:
    return config.operation == "training" and config.sharding == "fsdp" and collectives.size > 1


def build_job(
    config: JobConfig, restorer: CheckpointRestorer, collectives: Collectives, cache_dir: Path
) -> Job:
    """Each factory draws what it would in a script that seeds the generators and then calls it."""
    device = collectives.device
    seed_all(config.seed, device)
    data = Data(None, None, None, DataInfo(None, None, None), {}, Predictions())
    if config.data:
        data = load_data(config, restorer.fitted, cache_dir)
    seed_all(config.seed, device)
    listeners = build_listeners(config)
    seed_all(config.seed, device)
    step = _build_step(config)
    seed_all(config.seed, device)
    precision = Precision(config, device)
    model, meta = _build_model(config, data, restorer, precision, collectives)
    sharded = _set_weights(model, meta, config, data, restorer, precision, collectives)

    data.fitted.update(recipe(config, data.info))
    tasks = TaskResolver(
        config,
        model,
        data.info,
        before=restorer.fitted,
        fitted=data.fitted,
        resumed=restorer.resumed,
        scored_by_step=validates_itself(step),
    )
    loss = None if config.operation == "inference" else build_loss(config, model, tasks, device)
    modules = JobModules(model, loss.module if loss else None, step)
    if modules.loss is not None:
        if sharded:
            check_loss(modules)
        restorer.load_loss(modules.loss)
        collectives.broadcast(list(JobModules(modules.loss).named_tensors().values()))
    observers = share_observers(model, config, collectives)
    return Job(config, data, modules, tasks, loss, precision, listeners, step, sharded, observers)


def _build_step(config: JobConfig) -> Step | None:
    if config.step is None or config.operation == "inference":
        return None
    step = call_factory(config.step, "step")
    if not isinstance(step, Step) or type(step).train_step is Step.train_step:
        raise JobError(
            f"step: {config.step.factory} returned a {type(step).__name__}; it must return an "
            "instance of a subclass of trainshed.Step that has a train_step(self, run, batch)"
        )
    return step


def _build_model(
    config: JobConfig,
    data: Data,
    restorer: CheckpointRestorer,
    precision: Precision,
    collectives: Collectives,
) -> tuple[nn.Module, MetaModel]:
    model = build_model(config, data.info)
    meta = MetaModel(model)
    if _has_lazy_layers(model):
        _size_lazy_layers(model, config, data, collectives)
    if not meta:
        initialize(model, config)
    if config.operation == "training":
        notes = []
        if kept := prepare_for_training(model, config):
            notes.append(f"The factory left these in eval mode, and they stay so: {some_of(kept)}.")
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if precision.keep_in_fp32(trained, [*model.parameters(), *model.buffers()]):
            notes.append(
                f"Trained weights are kept in fp32, and computed with in {precision.half}."
            )
        if notes and collectives.rank == 0:
            print(*notes, sep="\n")
    restorer.widen_model(model, precision)
    return model, meta


def _set_weights(
    model: nn.Module,
    meta: MetaModel,
    config: JobConfig,
    data: Data,
    restorer: CheckpointRestorer,
    precision: Precision,
    collectives: Collectives,
) -> ShardedModel | None:
    """Put the model on its devices, and only then fill it, so that a rank reads only its share."""
    meta.allocate()
    if config.memory_format == "channels_last":
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    shards = _shards(config, collectives)
    if not shards:  # Sharding moves it in parts, since it may not fit one device whole.
        model.to(collectives.device)
    if not restorer.has_all_weights:  # A factory may draw from a generator that is not seeded.
        tensors = JobModules(model).named_tensors()
        collectives.broadcast([t for name, t in tensors.items() if name not in meta.names])
    sharded = ShardedModel(model, collectives, precision.half) if shards else None
    loaded = restorer.load_model(model, data.fitted)
    if meta:
        meta.fill(fills_of(model, config), loaded)
        tensors = JobModules(model).named_tensors()
        drawn = (t for name, t in tensors.items() if name not in loaded and is_ordinary(t))
        collectives.broadcast(list(drawn))
    return sharded


def _has_lazy_layers(model: nn.Module) -> bool:
    """Some have no weights, such as a norm that is not affine."""
    of_torch = any(isinstance(module, LazyModuleMixin) for module in model.modules())
    return of_torch or any(map(nn.parameter.is_lazy, model.parameters()))


def _size_lazy_layers(
    model: nn.Module, config: JobConfig, data: Data, collectives: Collectives
) -> None:
    source = data.train or data.validation or data.predict
    batch = Batches(source, config, collectives, training=False).first()
    if batch is not None:
        modes = in_eval_mode(model)
        with torch.no_grad(), explained("model", batch):
            model.to(collectives.device).eval()(*batch.args, **batch.kwargs)
        set_modes(model, modes)
