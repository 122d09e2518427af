"""The bytes in storage after six checkpoints of a LoRA job, over those of its base model.

The models have random weights, so nothing is downloaded. The first has DistilGPT2's sizes. Every
stored file counts in full, also where it is a hard link.
"""

import torch

from benchmarks.checkpoints.configs import JOB, factory
from benchmarks.checkpoints.jobs import base_model
from benchmarks.options import Options
from benchmarks.report import number, print_table, progress
from benchmarks.service import BenchService

CHECKPOINTS = 6
_LLAMA = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
MODELS = {
    "GPT-2, rank 8 on attention": ("gpt2", 8, ["c_attn"], {"num_hidden_layers": 6}),
    "Llama, rank 4 on all matrices": ("llama", 4, "all-linear", _LLAMA | {"num_hidden_layers": 8}),
}
_QUICK = {"hidden_size": 48, "num_hidden_layers": 1}


def run(options: Options) -> None:
    rows = []
    with BenchService(options.folder) as service:
        for name, (kind, rank, targets, full_sizes) in MODELS.items():
            progress(name)
            sizes = full_sizes | (_QUICK if options.quick else {})
            config = JOB | {
                "model": factory("lora", kind=kind, rank=rank, targets=targets, **sizes),
                "data": factory("tokens", as_mapping=True),
                "loss": {"type": "model"},
                "iterations": CHECKPOINTS,
                "checkpoints": {"every_iterations": 1, "keep_last": CHECKPOINTS},
            }
            job_id = service.finish(service.submit(config))["id"]
            kept = service.get(f"/v1/jobs/{job_id}/checkpoints")["checkpoints"]
            files = (service.home / "storage" / "jobs" / job_id).rglob("*")
            stored = sum(file.stat().st_size for file in files if file.is_file())
            with torch.device("meta"):
                base = sum(p.nbytes for p in base_model(kind, **sizes).parameters())
            rows.append([name, len(kept), *map(number, (base / 2**20, stored / 2**20))])
            rows[-1].append(f"{stored / base:.3f}")
    print_table(["model", "checkpoints", "base, MiB", "stored, MiB", "over the base"], rows)
