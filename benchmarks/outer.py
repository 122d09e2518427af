"""How the outer optimizer's settings change the final validation loss of ranks that train apart.

Three unlike models train on two ranks with a cosine schedule: exactly, and joined every 32 updates
with each pair of settings. Each repeat is another seed. It reads no clock and needs no service.
"""

import itertools
from collections import defaultdict
from statistics import mean

from benchmarks.options import RANKS, Options
from benchmarks.report import print_table, progress
from benchmarks.workloads import VALIDATED, Config, for_updates
from tests.support.ranks import run_ranks

EXACT = "exact training"
SETTINGS = [(1.0, 0.0), (1.0, 0.3), (0.8, 0.5), (1.0, 0.5), (0.8, 0.7), (0.7, 0.9)]


def _ways() -> dict[str, Config]:
    apart = {
        f"rate {rate}, momentum {momentum}": {
            "every_iterations": 32,
            "outer_learning_rate": rate,
            "outer_momentum": momentum,
        }
        for rate, momentum in SETTINGS
    }
    return {EXACT: {}, **apart}


def run(options: Options) -> None:
    losses: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed, (model, config), (way, sync) in itertools.product(
        range(options.repeats), VALIDATED.items(), _ways().items()
    ):
        config = for_updates(config, 40 if options.quick else config["iterations"])
        result = run_ranks(config | {"seed": seed, "sync": sync}, options.folder, RANKS).finished()
        losses[way][model] += result.values("loss", "training_validation")
        progress(f"seed {seed}: {model}, {way}: {losses[way][model][-1]:.4f}")

    exact = {model: mean(values) for model, values in losses[EXACT].items()}
    print_table(
        ["mean validation loss", *VALIDATED],
        (
            [way, *(f"{mean(x):.4f} ({mean(x) / exact[m] - 1:+.1%})" for m, x in found.items())]
            for way, found in losses.items()
        ),
    )
