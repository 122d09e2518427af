"""The examples in the OpenAPI document."""

from typing import Any

_REF = "upload:" + "41ab" * 16
_JOB_ID = "j3f9c2a41b07"
_TIME = "2027-01-02T15:04:00.123Z"
_AT = {
    "epoch": 0,
    "iteration": 12,
    "rank": 1,
    "thread": 9640,
    "frame": None,
    "operation": "training",
}
_TRAINING = {
    "name": "fashion-mlp",
    "devices": {"kind": "cpu", "count": 2},
    "model": {"type": "mlp", "hidden": [512, 512]},
    "data": {"type": "npz", "train": "/data/train.npz", "validation": "/data/test.npz"},
    "epochs": 3,
    "optimizer": {"type": "adam", "learning_rate": 0.001},
    "evaluators": [{"type": "accuracy"}],
}

CONFIGS: dict[str, Any] = {
    "train": _TRAINING,
    "fork": {"init_from": {"job": _JOB_ID, "checkpoint": "best"}, "epochs": 6},
    "predict": {"operation": "inference", "init_from": {"job": _JOB_ID}, "data": {"predict": _REF}},
}
_RATE = "optimizer.learning_rate"
_SEARCH = {"metric": "accuracy", "trials": 40, "prune": "asha"}
_RATES = {"parameters": {_RATE: {"min": 0.0001, "max": 0.1, "log": True}}}
SWEEPS: dict[str, Any] = {"the learning rate": _TRAINING | {"sweep": _SEARCH | _RATES}}
SWEEP_CHANGES: dict[str, Any] = {"more trials, two at once": {"trials": 80, "parallel": 2}}
CHANGES: dict[str, Any] = {
    "halve the learning rate": {"learning_rate_scale": 0.5},
    "rename": {"name": "baseline", "labels": {"team": "vision"}},
}
TICKETS: dict[str, Any] = {"the best model": {"path": f"/v1/jobs/{_JOB_ID}/model?checkpoint=best"}}
USERS: dict[str, Any] = {"a member": {"name": "intern", "max_devices": 4, "max_priority": 0}}
USER_CHANGES: dict[str, Any] = {"lift a limit": {"max_devices": None}}
TOKENS: dict[str, Any] = {"for a laptop": {"name": "laptop"}}

_JOB = {
    "id": _JOB_ID,
    "name": "fashion-mlp",
    "owner": "intern",
    "labels": {},
    "sweep": None,
    "state": "running",
    "reason": "running on 2 cpu devices",
    "error": None,
    "attempt": 0,
    "restarts": 0,
    "priority": 0,
    "learning_rate_scale": 1.0,
    "devices": 2,
    "at": _AT,
    "latest": {"training": {"loss": 0.31, "learning_rate": 0.001}},
    "result": {"iteration": 9, "metrics": {"loss": 0.42, "accuracy": 0.85}},
    "run_seconds": 1.5,
    "progress": 0.01,
    "total_iterations": 1300,
    "eta_seconds": 4.5,
    "created_at": _TIME,
    "started_at": _TIME,
    "ended_at": None,
    "config": _TRAINING,
}
_ONLY_PAGE = {"total": 1, "offset": 0, "cursor": None, "previous": None}
_TRIAL = {
    "number": 0,
    "job": _JOB_ID,
    "state": "succeeded",
    "reason": "completed 1,407 iterations",
    "parameters": {_RATE: 0.002},
    "value": 0.87,
    "has_model": True,
    "iterations": 1407,
    "run_seconds": 4.2,
}
_SWEEP = {
    "id": "s7d04be1c952",
    "name": "fashion-mlp",
    "owner": "intern",
    "labels": {},
    "state": "running",
    "reason": "running trials",
    "metric": "accuracy",
    "operation": "training_validation",
    "mode": "max",
    "trials": 40,
    "parallel": None,
    "counts": {"running": 2, "succeeded": 1, "pruned": 3},
    "best": _TRIAL,
    "created_at": _TIME,
    "ended_at": None,
    "config": SWEEPS["the learning rate"],
}
_HISTORY = {
    "name": "loss",
    "operation": "training",
    "rank": None,
    "bucket": 16,
    "iteration": [0, 16],
    "time": [_TIME, _TIME],
    "mean": [1.4, 0.8],
    "min": [0.9, 0.6],
    "max": [2.3, 1.1],
    "nonfinite": [0, 0],
}
_EVENT = {"name": "loss", "value": 0.31, "weight": 64, "attempt": 0, "time": _TIME, "at": _AT}
_LINE = {"time": _TIME, "attempt": 0, "rank": 0, "text": "iteration 100: loss 0.52"}
_SERIES = {"name": "loss", "operation": "training", "ranks": [0, 1], "events": 26}
_CHECKPOINT = {"iteration": 468, "epoch": 0, "attempt": 0, "best": True, "size": 8036472}
_ENTRY = {"time": _TIME, "kind": "state", "attempt": 0, "state": "queued", "at": None}
_NODE = {"id": "7c1e", "address": "127.0.0.1", "hostname": "lab", "cpus": 2, "gpus": 0}
_DEVICE = {"id": "d0", "node": "7c1e", "kind": "cpu", "cpus": 1, "state": "busy", "job": _JOB_ID}
_MISTAKE = 'unknown key; did you mean "learning_rate"?'

ANSWERS: dict[str, Any] = {
    "Artifacts": {"artifacts": [{"name": "predictions.csv", "size": 5120}]},
    "Checkpoints": {"checkpoints": [_CHECKPOINT | {"metrics": {"loss": 0.42}, "time": _TIME}]},
    "Cluster": {
        "ready": True,
        "may_grow": False,
        "nodes": [_NODE | {"free_cpus": 1, "free_gpus": 0}],
        "devices": [_DEVICE],
    },
    "Epochs": {
        "epochs": [
            {"epoch": 0, "training": {"loss": 0.5}, "training_validation": {"accuracy": 0.85}}
        ]
    },
    "EventPage": {"events": [_EVENT], "cursor": "e1.26.0.0.0", "more": False, "rewind": None},
    "Health": {"status": "ready"},
    "Histories": {"histories": {_JOB_ID: _HISTORY}},
    "History": _HISTORY,
    "Identity": {"access": "write", "name": "intern", "role": "member"},
    "Importance": {"importance": {_RATE: 0.8, "model.hidden": 0.2}, "trials": 40},
    "Job": _JOB,
    "JobPage": {"jobs": [_JOB], "best": {"accuracy": _JOB_ID}} | _ONLY_PAGE,
    "LogPage": {"lines": [_LINE], "cursor": "l1.1", "more": False, "dropped": 0},
    "ProblemDocument": {
        "type": "about:blank",
        "title": "Unprocessable Entity",
        "status": 422,
        "detail": f"optimizer.learning_rat (line 7): {_MISTAKE}",
        "errors": [{"field": "optimizer.learning_rat", "message": _MISTAKE, "line": 7}],
    },
    "SeriesList": {"series": [_SERIES | {"first_iteration": 0, "last_iteration": 12}]},
    "Sweep": _SWEEP,
    "SweepPage": {"sweeps": [_SWEEP]} | _ONLY_PAGE,
    "Ticket": {"url": f"/v1/jobs/{_JOB_ID}/model?checkpoint=best&ticket=Zk3vQ8"},
    "Timeline": {"timeline": [_ENTRY | {"reason": "submitted"}], "cursor": "1", "more": False},
    "TrialPage": {"trials": [_TRIAL]} | _ONLY_PAGE,
    "Upload": {"ref": _REF, "size": 47040016},
}
"""By the name of the schema."""
