"""Several answers together, as a dict or a list that also turns into a table."""

import json
from collections import defaultdict
from typing import Any

from trainshed_core.schemas.history import History
from trainshed_core.schemas.sweeps import Trial
from trainshed_core.schemas.tabular import Tabular


class Curves(dict[str, History], Tabular):
    """One curve of each job, by id. Its table has a row for each point, with a `job` column."""

    def columns(self) -> dict[str, list[Any]]:
        columns: defaultdict[str, list[Any]] = defaultdict(list)
        for job_id, history in self.items():
            columns["job"] += [job_id] * len(history.iteration)
            for name, values in history.columns().items():
                columns[name] += values
        return dict(columns)


class Trials(list[Trial], Tabular):
    """A sweep's trials. Its table has a column `parameters.KEY` for each parameter."""

    def columns(self) -> dict[str, list[Any]]:
        rows = [trial.model_dump(mode="json") for trial in self]
        names = [name for name in Trial.model_fields if name != "parameters"]
        columns = {name: [row[name] for row in rows] for name in names}
        for key in self[0].parameters if self else ():
            columns[f"parameters.{key}"] = _of_one_type([trial.parameters[key] for trial in self])
        return columns


def _of_one_type(values: list[Any]) -> list[Any]:
    """Lists, mappings and mixed values become JSON, which a table can group by."""
    types = {type(value) for value in values if value is not None}
    is_plain = types <= {int, float} or types in ({str}, {bool})
    return values if is_plain else [json.dumps(value) for value in values]
