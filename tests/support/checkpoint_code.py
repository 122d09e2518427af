"""Job code for the tests of shards, of meta models and of Hugging Face's models."""

from contextlib import nullcontext

import torch
from torch import nn

from tests.support.training_code import CLASSES, FEATURES
from trainshed import Listener
from trainshed.training.checkpoints import staging
from trainshed.training.tensors import local_shard


def python(name, **args):
    return {"type": "python", "factory": f"{__name__}:{name}", "args": args}


def frozen_body():
    """The body has 100 KiB, and the head 2."""
    body = nn.Sequential(nn.Linear(FEATURES, 151), nn.Tanh(), nn.Linear(151, 151))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(151, CLASSES))


class SwapFrozen(Listener):
    """Changes a frozen weight in a way that neither its version nor a sum of it shows."""

    def on_batch_end(self, run, at):
        if at.iteration == 2:
            rows = local_shard(run.model[0][2].weight.detach()).data
            rows[-1, [-1, -2]] = rows[-1, [-2, -1]]


def with_copies_noted(note):
    copy = staging._copy

    def noting(header, tensors, link, buffers):
        with note.open("a") as file:
            print("frozen" if link else "other", file=file)
        return copy(header, tensors, link, buffers)

    staging._copy = noting


class Layered(nn.Module):
    """It has a reset that reaches into a child, a tied weight, buffers, and one of a single row."""

    def __init__(self, fault):
        super().__init__()
        self.first = nn.Linear(FEATURES, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.LayerNorm(8)
        self.last = nn.Linear(8, CLASSES)
        self.gate = nn.Linear(8, 1)
        self.again = nn.Linear(8, CLASSES)
        self.again.weight = self.last.weight
        self.register_buffer("scale", torch.tensor([2.0], device="cpu"), persistent=False)
        if fault == "no reset":
            self.offset = nn.Parameter(torch.zeros(8))
        if fault == "outside a reset":
            nn.init.zeros_(self.last.bias)

    def forward(self, x):
        x = self.first(x)[:, None]
        x = self.norm(self.attention(x, x, x)[0])[:, 0]
        return self.scale * self.last(x) + self.gate(x) * self.again(x)


def layered(meta=False, fault=None):
    with torch.device("meta") if meta else nullcontext():
        return Layered(fault)


def llama(meta=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=11, num_attention_heads=2, tie_word_embeddings=True, **sizes)
    with torch.device("meta") if meta else nullcontext():
        return LlamaForCausalLM(config)


def sentences():
    rows = torch.randint(11, (16, 6), generator=torch.Generator().manual_seed(0))
    return {"train": [{"input_ids": row, "labels": row} for row in rows]}
