"""Logs how much memory each rank holds."""

import psutil
import torch

from trainshed.listener import Listener, Run
from trainshed_core.at import At
from trainshed_core.config.listeners import MemoryConfig


class Memory(Listener):
    def __init__(self, config: MemoryConfig) -> None:
        self._every = config.every_iterations
        self._process = psutil.Process()

    def on_batch_end(self, run: Run, at: At) -> None:
        if at.iteration % self._every:
            return
        run.log("memory/resident_bytes", self._process.memory_info().rss)
        if run.device.type == "cuda":
            run.log("memory/gpu_bytes", torch.cuda.memory_allocated(run.device))
            run.log("memory/gpu_peak_bytes", torch.cuda.max_memory_allocated(run.device))
