"""The job code of the checkpoint benchmarks. Ranks import it as a file of its own."""

import time
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from trainshed import Listener

TOKENS = 1000


def tokens(as_mapping: bool = False) -> dict[str, Any]:
    x = torch.randint(TOKENS, (4096, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in x] if as_mapping else TensorDataset(x, x)
    return {"train": rows}


def base_model(kind: str, **sizes: int) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))


def lora(kind: str, rank: int, targets: str | list[str], **sizes: int) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules=targets)
    return get_peft_model(base_model(kind, **sizes), adapter)


def network(kind: str, width: int, depth: int, meta: bool = False) -> nn.Module:
    """A transformer has many tensors of mixed sizes, and an MLP a few large ones."""

    def block() -> nn.Module:
        if kind == "mlp":
            return nn.Sequential(nn.Linear(width, width), nn.Tanh())
        return nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True, norm_first=True)

    with torch.device("meta") if meta else nullcontext():
        blocks = [block() for _ in range(depth)]
        return nn.Sequential(nn.Embedding(TOKENS, width), *blocks, nn.Linear(width, TOKENS))


class Gaps(Listener):
    """Logs the time from the end of each update to the start of the next."""

    def __init__(self, rest_seconds: float) -> None:
        self._rest_seconds, self._ended = rest_seconds, 0.0

    def on_batch_end(self, run: Any, at: Any) -> None:
        if at.iteration:
            time.sleep(self._rest_seconds)
        self._ended = time.perf_counter()

    def on_batch_start(self, run: Any, at: Any) -> None:
        if self._ended:
            run.log("gap", time.perf_counter() - self._ended)
