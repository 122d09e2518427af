"""The top level of the config."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_core import PydanticKnownError

from trainshed_core.config.agreement import check_agreement
from trainshed_core.config.base import ONE_LINE, Count, File, Index, Python, Section
from trainshed_core.config.data import DataConfig
from trainshed_core.config.evaluators import EvaluatorConfig
from trainshed_core.config.initializers import InitializerConfig
from trainshed_core.config.listeners import ListenerConfig
from trainshed_core.config.losses import LossConfig
from trainshed_core.config.models import ModelConfig
from trainshed_core.config.notify import Notify
from trainshed_core.config.optimizers import OptimizerConfig
from trainshed_core.config.problems import ConfigError
from trainshed_core.config.script import Script
from trainshed_core.config.task import TaskConfig

Name = Annotated[str, Field(max_length=200, pattern=ONE_LINE)]
LabelKey = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f\x7f=]+$")]
Labels = Annotated[dict[LabelKey, Name], Field(max_length=100)]
Priority = Annotated[int, Field(ge=-1_000_000, le=1_000_000)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=200)]
Requirement = Annotated[str, Field(min_length=1, max_length=4096, pattern=ONE_LINE)]
OptimizerName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=50)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]


class Devices(Section):
    """The devices that the job runs on: all of them or none."""

    kind: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs where the cluster has any."""
    count: Annotated[int, Field(ge=1, le=4096)] = 1
    """How many devices, each running one rank."""
    min_count: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Run on as few as this while `count` are not to be had, and grow when they are."""
    cpus_per_device: Annotated[int, Field(ge=1, le=1024)] = 1
    """The cores that each device reserves and computes with."""

    @model_validator(mode="after")
    def _min_count_is_a_minimum(self) -> Self:
        if self.min_count is not None and self.min_count > self.count:
            raise ValueError(f"min_count ({self.min_count}) is above count ({self.count})")
        return self


class Validation(Section):
    """When the job validates, and on how much."""

    every_iterations: Count | None = None
    """Validate after every so many updates and at the end, in place of after each epoch."""
    max_batches: Count | None = None
    """Use only the first so many batches."""
    batch_size: Count | None = None
    """Rows in a batch, over all devices together. Default: the job's `batch_size`."""


class Ema(Section):
    """An exponential moving average of the weights. Validation and the job's model use it."""

    decay: Annotated[float, Field(ge=0, lt=1)]
    """The share of the average that each update keeps. It starts from the first update."""


class Sync(Section):
    """How often the ranks meet. On a slow network, training apart for a while is much quicker."""

    every_iterations: Count = 1
    """Above 1, ranks train apart, and are joined after so many updates and before a validation."""
    outer_learning_rate: Annotated[float, Field(gt=0, le=10)] = 0.8
    """At a join, the rate of the SGD step whose gradient is the mean of the ranks' changes."""
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """That step's Nesterov momentum. With 0 and a rate of 1, a join is the plain mean."""


class Best(Section):
    """What makes a checkpoint the best one."""

    metric: Name
    """A series of the validation."""
    mode: Literal["min", "max"] | None = None
    """Default: the evaluator's own direction, or `min` for a loss or error."""


class Checkpoints(Section):
    """When checkpoints are taken and which are kept.

    With no trigger given: at each epoch's end and each minute, and in between every few seconds an
    interim one, which the next replaces; all within 2% of the job's time. The best checkpoint and
    one at the job's end are always taken and kept.
    """

    every_epochs: Count | None = None
    """Take one after every so many epochs."""
    every_iterations: Count | None = None
    """Take one after every so many updates."""
    every_seconds: Seconds | None = None
    """Take one whenever so much time has passed."""
    keep_last: Annotated[int, Field(ge=1, le=100_000)] = 2
    """How many of the newest are kept."""
    keep_every: Count | None = None
    """Also keep those taken after a multiple of so many updates."""
    best: Best | None = None
    """Default: early stopping's metric, else the validation loss."""


class InitFrom(Section):
    """Another job's checkpoint, to fork, fine-tune, evaluate or predict from.

    A config that has `init_from` and no `model` takes every key that it leaves out from that job.
    """

    job: Annotated[str, Field(min_length=1, max_length=64, pattern=ONE_LINE)]
    """The other job's id."""
    checkpoint: Literal["latest", "best"] | Index | None = None
    """`latest`, `best` or an iteration. Default: the one that its model download gives."""
    weights_only: bool = False
    """Start at iteration 0 with a new optimizer, rather than go on where the checkpoint is."""


class Environment(Section):
    """What the job's process finds around it."""

    pip: Annotated[list[Requirement], Field(max_length=200)] | File = Field(default=[])
    """Packages that the job needs, or a requirements file. Those that a node lacks are added."""
    vars: Annotated[
        dict[VariableName, Annotated[str, Field(max_length=32_768, pattern=r"^[^\x00]*$")]],
        Field(max_length=200),
    ] = Field(default={})
    """Environment variables. Whoever can read the job sees them."""
    secrets: Annotated[list[VariableName], Field(max_length=200)] = Field(default=[])
    """Names of variables to pass on from the worker's environment. Their values are masked."""


class JobConfig(Section):
    """One job: what to train, on what, and how."""

    name: Name = ""
    """Shown in lists."""
    labels: Labels = Field(default={})
    """Keys and values to find the job by."""
    operation: Literal["training", "evaluation", "inference"] = "training"
    """`evaluation` scores `data.validation`; `inference` predicts for `data.predict`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the weights, the data order and every random generator."""
    devices: Devices = Devices()
    code: File | None = None
    """Your own modules: a `.py` file, or a zip or tar of a folder."""
    script: Script | None = None
    """Your own training program, in place of `model` and `data`."""
    step: Python | None = None
    """A `trainshed.Step` that makes each update, in place of one backward pass of `loss`."""
    model: ModelConfig | None = Field(default=None, validate_default=True)
    """Required, unless the job is a `script`."""
    data: DataConfig | None = Field(default=None, validate_default=True)
    """Required, unless the job is a `script` or has a `step`."""
    epochs: Count | None = None
    """Passes over the training data. With `iterations` too, whichever ends first."""
    iterations: Count | None = None
    """Optimizer updates."""
    batch_size: Annotated[int, Field(ge=1, le=2**31)] = 32
    """Rows in an update, over all devices together."""
    micro_batch_size: Count | None = None
    """The most rows that a device takes at once. Gradients accumulate."""
    initializer: InitializerConfig | None = None
    """Default: keep the model's own weights."""
    optimizer: OptimizerConfig | None = None
    """Default: `adam`."""
    optimizers: (
        Annotated[dict[OptimizerName, OptimizerConfig], Field(min_length=1, max_length=32)] | None
    ) = None
    """A `step`'s optimizers by name, in place of `optimizer`. The first one's loss is `loss`."""
    ema: Ema | None = None
    loss: LossConfig | None = None
    """Default: the model's own where it returns one, else the one for the task's `kind`."""
    task: TaskConfig = TaskConfig()
    evaluators: Annotated[list[EvaluatorConfig], Field(max_length=100)] = Field(default=[])
    """Computed over all the validation data, at each validation."""
    listeners: Annotated[list[ListenerConfig], Field(max_length=100)] = Field(default=[])
    """Called in this order, after the default ones."""
    trainable: Annotated[list[Name], Field(min_length=1, max_length=1000)] | None = None
    """Globs of the parameters to train. Frozen normalisation layers stay in eval mode."""
    precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32"
    """The type that the forward pass computes in. Trained weights stay in fp32. `tf32` is for the
    matrix products of a GPU, and is `fp32` on a CPU."""
    memory_format: Literal["contiguous", "channels_last"] = "contiguous"
    """`channels_last` converts the model and 4-D inputs to torch's layout of that name."""
    compile: bool = False
    """Run the model through `torch.compile`."""
    sharding: Literal["none", "fsdp"] = "none"
    """`fsdp` spreads the weights, gradients and optimizer state over the devices."""
    sync: Sync = Sync()
    validation: Validation = Validation()
    checkpoints: Checkpoints = Checkpoints()
    init_from: InitFrom | None = None
    environment: Environment = Environment()
    max_restarts: Annotated[int, Field(ge=0, le=10_000)] = 3
    """How many failures the job is restarted after."""
    stall_timeout_seconds: Seconds | None = 1800
    """How long the job may go without finishing a batch before that counts as a failure. `null`,
    the default for a `script`, is no limit."""
    priority: Priority = 0
    """Higher runs first, and takes devices from lower, which checkpoints and waits."""
    notify: Notify | None = None

    @model_validator(mode="before")
    @classmethod
    def _a_script_may_be_silent(cls, values: Any) -> Any:
        is_script = isinstance(values, dict) and values.get("script") is not None
        return {"stall_timeout_seconds": None} | values if is_script else values

    @field_validator("model", "data", mode="before")
    @classmethod
    def _only_a_script_goes_without(cls, value: Any, info: ValidationInfo) -> Any:
        # A `script` that is not valid is absent from `info.data`.
        is_script = info.data.get("script", "invalid") is not None
        if is_script and value is not None:
            raise ValueError(
                f"a job has either `script` or `{info.field_name}`, since a script makes its own; "
                "remove one of them"
            )
        may_lack = info.field_name == "data" and info.data.get("step", "invalid") is not None
        if not (is_script or may_lack) and value is None:
            raise PydanticKnownError("missing")
        return value

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        is_endless = self.epochs is None and self.iterations is None
        if self.operation == "training" and self.script is None and is_endless:
            raise ConfigError.at("epochs", "a training job needs `epochs` or `iterations`")
        return self

    @model_validator(mode="after")
    def _has_its_data(self) -> Self:
        if self.data:
            self.data.check_for(self.operation)
        return self

    @model_validator(mode="after")
    def _components_agree(self) -> Self:
        check_agreement(self)
        return self
