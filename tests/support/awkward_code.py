"""Awkward parts of models, listeners that edit them, and the plain loop that runs the same."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.support import training_code
from tests.support.plain_training import Plain
from trainshed import At, Listener

WIDTH = training_code.FEATURES


def python(name, **args):
    return {"type": "python", "factory": f"{__name__}:{name}", "args": args}


def linear():
    return nn.Linear(WIDTH, WIDTH)


class WritesThroughView(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 3, 1)

    def forward(self, x):
        maps = self.convolution(x.view(-1, 3, 2, 2))
        maps.view(len(x), -1)[:, ::2] = 0
        return maps.flatten(1)


class RecomputesView(WritesThroughView):
    def forward(self, x):
        maps = self.convolution(x.view(-1, 3, 2, 2))
        return checkpoint(lambda m: m.tanh().view(len(m), -1), maps, use_reentrant=False)


class Tied(nn.Sequential):
    def __init__(self, how):
        super().__init__(linear(), nn.Tanh(), linear())
        if how == "parameter":
            self[2].weight = self[0].weight
        else:
            shared = self[0].weight.data
            self[2].weight.data = shared.t() if how == "transposed" else shared


def frozen_in_eval_mode():
    part = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.5))
    return part.eval().requires_grad_(False)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.never, self.rare = linear(), linear()

    def forward(self, x):
        chosen = x[:, :1] > 0.9
        return x + chosen * self.rare(x) if chosen.any() else x


class GrowsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("late", None)

    def forward(self, x):
        if self.training:
            self.seen = torch.cat([self.seen, torch.ones(1)])
            self.late = torch.full((WIDTH,), 0.01 * len(self.seen))
        return x + (0 if self.late is None else self.late) + 0.02 * self.seen.sum()


class Counts(nn.Module):
    """Counts all its calls, in a number, a buffer, and a tensor that no `state_dict` has."""

    def __init__(self):
        super().__init__()
        self.calls, self.loose = 0, torch.zeros(())
        self.register_buffer("kept", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.kept += 1
        self.loose += 1
        return x + 0.01 * (self.calls + 2 * self.kept + 3 * self.loose)


class Scaled(nn.Module):
    def __init__(self, dtype=torch.float32, shape=(WIDTH,)):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(shape, dtype=dtype))

    def forward(self, x):
        return (x * self.scale).float()


class KnowsItsMode(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, x):
        return self.gain * x * (1.0 if self.training else 0.8)


PARTS = {
    "linear": linear,
    "view": WritesThroughView,
    "recomputed view": RecomputesView,
    "tied": lambda: Tied("parameter"),
    "tied by data": lambda: Tied("data"),
    "tied and transposed": lambda: Tied("transposed"),
    "frozen": frozen_in_eval_mode,
    "branches": Branches,
    "growing buffer": GrowsBuffer,
    "counter": Counts,
    "double": lambda: Scaled(torch.float64),
    "scalar": lambda: Scaled(shape=()),
}


class Composed(nn.Module):
    def __init__(self, parts=()):
        super().__init__()
        self.stem = linear().requires_grad_(False)
        self.parts = nn.Sequential(*(PARTS[name]() for name in parts))
        self.moody = KnowsItsMode()
        self.neck, self.head = linear(), nn.Linear(WIDTH, training_code.CLASSES)

    def forward(self, x):
        return self.head(self.neck(self.moody(self.parts(self.stem(x)))).tanh())


class Tempered(nn.Module):
    """A loss that learns a temperature and a bias."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(1))
        self.bias = nn.Parameter(torch.randn(training_code.CLASSES))

    def forward(self, output, target):
        return functional.cross_entropy(output * self.log_scale.exp() + self.bias, target)


def by_shape(groups, slow=0.02):
    """Regroups: matrices learn slowly."""
    parameters = [p for group in groups for p in group["params"]]
    matrices = {"params": [p for p in parameters if p.ndim > 1], "lr": slow}
    others = {"params": [p for p in parameters if p.ndim <= 1]}
    return torch.optim.SGD([matrices, others], lr=0.1, momentum=0.5)


class Sharpness(torch.optim.SGD):
    """Takes the gradient, climbs it, and descends by the gradient that it finds there."""

    def __init__(self, groups):
        super().__init__(groups, lr=0.1)

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "this optimizer needs a closure"
        used = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        climbs = [0.05 * p.grad for p in used]
        for parameter, climb in zip(used, climbs, strict=True):
            parameter += climb
        with torch.enable_grad():
            closure()
        for parameter, climb in zip(used, climbs, strict=True):
            parameter -= climb
        super().step()


EDITS = {
    "unfreeze": ("on_epoch_start", "if at.epoch == 1: model.stem.requires_grad_(True)"),
    "add a group": (
        "on_batch_start",
        "if at.iteration == 2:\n"
        "    model.stem.requires_grad_(True)\n"
        "    run.optimizer.add_param_group({'params': [*model.stem.parameters()], 'lr': 0.03})",
    ),
    "freeze": ("on_batch_end", "if at.iteration == 3: model.neck.requires_grad_(False)"),
    "clamp": ("on_batch_end", "with torch.no_grad(): model.head.weight.clamp_(-0.25, 0.25)"),
    "new memory": ("on_batch_end", "model.head.weight.data = model.head.weight.data * 0.98"),
    "new layout": (
        "on_epoch_end",
        "model.neck.weight.data = model.neck.weight.data.t().contiguous().t()",
    ),
    "normalise": (
        "on_before_update",
        "model.head.weight.grad = model.head.weight.grad / (model.head.weight.grad.norm() + 1)",
    ),
    "look": ("on_epoch_end", "model.eval()"),
    "part in eval mode": ("on_epoch_start", "if at.epoch == 1: model.moody.eval()"),
    "attribute": ("on_batch_end", "if at.iteration == 1: model.moody.gain = 0.7"),
    "set the rate": ("on_epoch_end", "for g in run.optimizer.param_groups: g['lr'] *= 0.6"),
    "scale the rate": ("on_batch_end", "if at.iteration == 4: run.scale_learning_rate(0.5)"),
}


class Edits(Listener):
    """Runs `statement` at every call of `hook`."""

    def __init__(self, hook, statement):
        def act(run, at):
            exec(statement, globals() | {"run": run, "at": at, "model": run.model, "self": self})

        setattr(self, hook, act)


def edit(name):
    return edits(*EDITS[name])


def edits(hook, statement):
    return python("Edits", hook=hook, statement=statement)


class SwapsForValidation(Listener):
    """Validates half of each weight, and keeps the rest where no checkpoint sees it."""

    def on_validation_start(self, run, at):
        self.kept = {name: tensor.clone() for name, tensor in run.model.state_dict().items()}
        run.model.load_state_dict({name: tensor / 2 for name, tensor in self.kept.items()})

    def on_validation_end(self, run, at):
        run.model.load_state_dict(self.kept)


def in_half_precision(dtype="bfloat16"):
    return nn.Sequential(
        Casts(getattr(torch, dtype)), training_code.mlp(16).to(getattr(torch, dtype))
    )


class Casts(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return x.to(self.dtype)


def quantization_aware():
    from torch.ao import quantization

    stubs = quantization.QuantStub(), quantization.DeQuantStub()
    model = nn.Sequential(stubs[0], nn.Linear(WIDTH, training_code.CLASSES), stubs[1])
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def build(component, *first):
    module, _, name = component["factory"].partition(":")
    return getattr(__import__(module, fromlist=[name]), name)(*first, **component.get("args", {}))


def _optimizer(config, parameters):
    options = dict(config["optimizer"])
    kind = options.pop("type")
    if kind == "python":
        return build(config["optimizer"], [{"params": parameters}])
    options["lr"] = options.pop("learning_rate")
    return {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[kind](parameters, **options)


def train_as_a_script(config):
    """A plain loop that calls the job's listeners. Returns it with its validation losses."""
    data = {name: rows.tensors for name, rows in build(config["data"]).items()}
    listeners = [build(each) for each in config.get("listeners", [])]
    torch.manual_seed(0)
    model = build(config["model"])
    own_loss = config["loss"]["type"] == "python"
    loss = build(config["loss"]) if own_loss else nn.CrossEntropyLoss()
    adds_groups = "add_param_group" in str(config)
    trained = [p for p in model.parameters() if p.requires_grad or not adds_groups]
    optimizer = _optimizer(config, [*trained, *loss.parameters()])
    plain, validation_losses = Plain(model, [], []), []
    modes = {module: module.training for module in model.modules()}

    def scale_learning_rate(factor):
        for group in optimizer.param_groups:
            group["lr"] *= factor

    run = SimpleNamespace(model=model, optimizer=optimizer, scale_learning_rate=scale_learning_rate)

    def call(hook, epoch, iteration):
        for listener in listeners:
            getattr(listener, hook)(run, At(epoch, iteration))

    def batches(split):
        return zip(*(tensor.split(config["batch_size"]) for tensor in data[split]), strict=True)

    def update(x, y, epoch, iteration):
        values = []

        def closure():
            optimizer.zero_grad()
            values.append(loss(model(x), y))
            values[-1].backward()
            call("on_before_update", epoch, iteration)
            return values[-1]

        call("on_batch_start", epoch, iteration)
        if isinstance(optimizer, Sharpness):
            closure()
        optimizer.step(closure)
        plain.losses.append(values[0].item())
        call("on_batch_end", epoch, iteration)

    call("on_train_start", 0, 0)
    for epoch in range(config["epochs"]):
        for module, mode in modes.items():
            module.training = mode
        call("on_epoch_start", epoch, len(plain.losses))
        for x, y in batches("train"):
            update(x, y, epoch, len(plain.losses))
        model.eval()
        with torch.no_grad():
            total = sum(loss(model(x), y).item() * len(y) for x, y in batches("validation"))
        validation_losses.append(total / len(data["validation"][0]))
        call("on_epoch_end", epoch, len(plain.losses) - 1)
    return plain, validation_losses
