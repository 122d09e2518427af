"""Models, data and listeners that the loop's tests name as factories."""

import json
import math
import os
import random
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset, TensorDataset

from trainshed import Listener, Operation
from trainshed.components.networks import Mlp
from trainshed.training import kernels
from trainshed.training.reducers import all_reduce, choose, fsdp

FEATURES, CLASSES, TOKENS = 12, 3, 11
HOOKS = {name for name in vars(Listener) if name.startswith("on_")} - {"on_exception", "on_resume"}


def python(name, **args):
    return {"type": "python", "factory": f"{__name__}:{name}", "args": args}


def job(model=None, data=None, shuffle=False, **more):
    """49 rows in batches of 16: each epoch ends with a batch of one row."""
    return {
        "model": model or python("mlp"),
        "data": (data or python("classes")) | {"shuffle": shuffle},
        "epochs": 2,
        "batch_size": 16,
        "optimizer": {"type": "sgd", "learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.01},
        "loss": {"type": "cross_entropy"},
        **more,
    }


def _rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, FEATURES, generator=generator)
    noise = torch.randn(count, CLASSES, generator=generator)
    return x, (x[:, :CLASSES] + noise).argmax(1)


def classes(rows=49, validation=21):
    data = {"train": TensorDataset(*_rows(rows, 1))}
    return data | {"validation": TensorDataset(*_rows(validation, 2))} if validation else data


def from_folders(train, more, shards, member):
    assert Path(shards).is_file()
    return classes(sum(int(Path(folder, member).read_text()) for folder in (train, *more)))


def with_bad_validation():
    x, y = _rows(4, 2)
    return classes() | {"validation": TensorDataset(x[:, :5], y)}


def tokens(rows=49):
    """Sequences of which a very uneven number of targets count, and in some none."""
    generator = torch.Generator().manual_seed(3)
    x = torch.randint(TOKENS, (rows, 6), generator=generator)
    y = (x + 1) % TOKENS
    y[torch.arange(6) >= (torch.arange(1, rows + 1) ** 2 % 7)[:, None]] = -100
    return {"train": TensorDataset(x, y)}


def images(rows=33):
    generator = torch.Generator().manual_seed(4)
    x = torch.randn(rows, 1, 12, 12, generator=generator)
    return {"train": TensorDataset(x, torch.randint(CLASSES, (rows,), generator=generator))}


class Stream(IterableDataset):
    def __init__(self, rows=49):
        self.rows = rows

    def __iter__(self):
        return zip(*_rows(self.rows, 1), strict=True)


def mlp(width=96, dropout=0.0, norm=False, inputs=FEATURES, outputs=CLASSES):
    """Large enough for ranks to split its update, with a cut in the middle of a matrix."""
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.BatchNorm1d(width) if norm else nn.Identity(),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Dropout(dropout),
        nn.Tanh(),
        nn.Linear(width, outputs),
    )


def built_in_mlp():
    return Mlp(FEATURES, CLASSES, [96, 96], "tanh")


def unseeded():
    torch.manual_seed(os.getpid())
    return mlp(norm=True)


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, CLASSES))


class Noisy(nn.Module):
    """Draws from all three global generators."""

    def __init__(self):
        super().__init__()
        self.body = mlp(dropout=0.3, norm=True)

    def forward(self, x):
        return self.body(x + 0.1 * random.gauss(0, 1) + 0.1 * float(np.random.randn()))


class Branching(nn.Module):
    """`never` gets no gradient, and `rare` gets one only from a few rows."""

    def __init__(self):
        super().__init__()
        self.body, self.never = mlp(), nn.Linear(4, 4)
        self.rare = nn.Linear(FEATURES, CLASSES)

    def forward(self, x):
        output, chosen = self.body(x), x[:, :1] > 1.5
        return output + chosen * self.rare(x) if chosen.any() else output


class MixedTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(outputs=5), nn.Linear(5, CLASSES).double()

    def forward(self, x):
        return self.head(self.body(x).double()).float()


class Conjugating(nn.Module):
    """Autograd only marks its gradient as conjugated."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(CLASSES, FEATURES, dtype=torch.cfloat))

    def forward(self, x):
        return (x.cfloat() @ self.weight.mH).abs()


class Signing(nn.Module):
    """Autograd gives the signs a gradient of zeros that has no memory."""

    def __init__(self):
        super().__init__()
        self.signs, self.body = nn.Parameter(torch.randn(CLASSES)), mlp()

    def forward(self, x):
        return self.body(x) * torch.sgn(self.signs)


class Recomputing(nn.Module):
    """Its shared layer gets its gradient in two backward passes, one inside the other."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(FEATURES, CLASSES), nn.Linear(CLASSES, CLASSES)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = torch.utils.checkpoint.checkpoint(self.shared, x, use_reentrant=True)
        return x


class Tagger(nn.Module):
    def __init__(self, sparse=False, tied=False):
        super().__init__()
        self.table = nn.Embedding(TOKENS, 96, sparse=sparse)
        self.blocks = nn.ModuleList([nn.Linear(96, 96)])
        self.head = nn.Linear(96, TOKENS)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.blocks[0](self.table(x)).tanh() / 8)


class TaggerWithClassesSecond(Tagger):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)


class Viewing(nn.Module):
    """Flattens with `view`, which fails on a channels-last tensor."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3)
        self.head = nn.Linear(16 * 3 * 3, CLASSES)

    def forward(self, x):
        x = self.second(functional.avg_pool2d(self.first(x), 2).tanh())
        return self.head(x.view(len(x), -1))


class Greedy(nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, CLASSES)

    def forward(self, x):
        return torch.empty(2**55)


class Gradientless(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre = nn.Parameter(torch.zeros(FEATURES))

    def forward(self, x):
        return {"loss": (x - self.centre.detach()).square().mean()}


class SetsGradient(Listener):
    """Gives `Gradientless` the gradient of half the mean squared distance."""

    def on_before_update(self, run, at):
        rows = torch.cat([torch.empty(0, FEATURES), *(batch.args[0] for batch in run.batches)])
        mean = run.sum_over_ranks(rows.sum(0)) / run.sum_over_ranks(torch.tensor(len(rows)))
        run.model.centre.grad = run.model.centre.detach() - mean


class Meddling(Listener):
    """Changes the gradients by their norm, and the weights after each update."""

    def on_before_update(self, run, at):
        meddle_with_gradients(run.model)

    def on_batch_end(self, run, at):
        meddle_with_weights(run.model)


def meddle_with_gradients(model):
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])
    for parameter in model.parameters():
        parameter.grad = parameter.grad / norm


def meddle_with_weights(model):
    for parameter in model.parameters():
        parameter.data = parameter.data * 0.99


def whole_tensor_optimizer(groups):
    return torch.optim.Adafactor(groups, lr=0.01)


class Recorder(Listener):
    """Writes each hook's `At` to an artifact of its rank."""

    def __init__(self, operations=("training",)):
        self.operations = [Operation(operation) for operation in operations]
        self.calls = []
        for hook in HOOKS:
            setattr(self, hook, lambda run, at, hook=hook: self._record(hook, run, at))

    def _record(self, hook, run, at):
        frame = at.frame and [at.frame.name, at.frame.iteration]
        self.calls.append([hook, at.epoch, at.iteration, at.operation, frame])
        (run.artifact_dir / f"calls-{at.rank}.json").write_text(json.dumps(self.calls))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Counting(Listener):
    """Logs a sum that only its own state can carry over a restart."""

    def __init__(self):
        self.total = torch.zeros(())

    def on_batch_end(self, run, at):
        self.total += run.loss + at.rank
        run.log("total", self.total)

    def on_epoch_end(self, run, at):
        run.log("seen", run.latest("total", Operation.TRAINING) + run.loss)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Fingerprint(Listener):
    """Logs a number that differs if any weight or buffer does."""

    def on_batch_end(self, run, at):
        run.log("fingerprint", sum(t.double().abs().sum() for t in run.model.state_dict().values()))


class Does(Listener):
    """Runs `statement` in one hook at one iteration, on one rank or on all."""

    def __init__(self, hook, iteration, statement, rank=None):
        def act(run, at):
            if at.iteration == iteration and rank in (None, at.rank):
                exec(statement, globals() | {"run": run, "at": at, "nan": math.nan})

        setattr(self, hook, act)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Mourns(Listener):
    def on_exception(self, run, at, error):
        run.log(type(error).__name__, 1)
        raise ValueError("one more")


class Unstorable(Listener):
    def state_dict(self):
        return {"thing": object()}


def with_reducers_noted(folder, also=None):
    """Each rank writes which reducer it chose, and how many weights its optimizer is given."""
    chosen = choose.Reducers.choose

    def note(reducers, parameters, **options):
        reducer = chosen(reducers, parameters, **options)
        held = [part for name in parameters if (part := reducer.optimized(name)) is not None]
        count = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in held)
        Path(folder, f"reducer-{reducers.collectives.rank}").write_text(
            json.dumps([type(reducer).__name__, count])
        )
        return reducer

    choose.Reducers.choose = note
    if also:
        also()


def noted_reducers(folder):
    return [tuple(json.loads(file.read_text())) for file in sorted(folder.glob("reducer-*"))]


def with_graphs_noted(file):
    """Each update writes down whether a graph has been recorded."""
    from torch._inductor.cudagraph_trees import get_manager

    from trainshed.listeners.timing import Timing

    def note(*_):
        manager = get_manager(0, create_if_none_exists=False)
        file.write_text(str(bool(manager and manager.roots)))

    Timing.on_batch_end = note


def without_fast_paths():
    os.environ["TRAINSHED_FAST_PATHS"] = "0"


def as_before_torch_2_13():
    del fsdp.FSDPModule.set_reduce_scatter_unused_params


def with_small_units():
    fsdp.MIN_UNIT = 1000


def with_small_buckets():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    all_reduce.BUCKET_BYTES = 32


def with_small_files():
    """Both shared memory and checkpoints count as files."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def with_onednn(compiled=False):
    kernels.MIN_PRODUCTS = kernels.MIN_SIDE = 2
    assert kernels.onednn_is_right()
    kernels.use_onednn_for_products(compiled=compiled)


def note_loaded_modules():
    globals()["LOADED"] = set(sys.modules)
