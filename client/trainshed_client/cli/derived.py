"""The config of a job that starts from another's checkpoint."""

from contextlib import suppress
from typing import Any

from trainshed_client.draft import Draft, parse_overrides
from trainshed_client.errors import Invalid
from trainshed_core.config import JobConfig
from trainshed_core.config.inheritance import inherit
from trainshed_core.schemas.jobs import Job

_VERBS = {"training": "fork", "evaluation": "evaluate", "inference": "predict"}
_NAME_LENGTH = 200


def derive(
    source: Job,
    operation: str,
    checkpoint: str | None,
    sets: list[str] | None,
    *,
    file: str | None = None,
    weights_only: bool = False,
) -> Draft:
    """The service takes the keys that it leaves out from the source's config."""
    if source.config.get("script") and operation != "training":
        why = "is a script, whose model only its own code can run; fork it with other script.args"
        raise Invalid.of({"JOB": f"job {source.id} {why}"})
    if checkpoint not in (None, "latest", "best") and not checkpoint.isdecimal():
        raise Invalid.of({"--checkpoint": "give latest, best or an iteration"})
    which = int(checkpoint) if checkpoint and checkpoint.isdecimal() else checkpoint
    config: dict[str, Any] = {
        "name": f"{_VERBS[operation]} {source.name or source.id}"[:_NAME_LENGTH],
        "operation": operation,
        "init_from": {"job": source.id, "checkpoint": which, "weights_only": weights_only},
    }
    if file is not None:
        config["data"] = {"validation" if operation == "evaluation" else "predict": file}
    overrides = parse_overrides(sets or [])
    simple = {key: value for key, value in overrides.items() if _stands_alone(key)}
    draft = Draft.of(config, simple)
    if simple == overrides:
        return draft
    # The service inherits whole sections, so a change inside one needs the rest of it spelt out.
    whole = inherit(source.config, draft.values)
    return Draft.of(whole, _retyped_sections(source, overrides) | overrides)


def _retyped_sections(source: Job, overrides: dict[str, Any]) -> dict[str, Any]:
    """Those whose `type` changes, without their defaults, which the new type may not know."""
    stated = JobConfig.model_validate(source.config).model_dump(mode="json", exclude_defaults=True)
    sections = {}
    for key in overrides:
        *steps, last = key.split(".")
        if last == "type" and not _stands_alone(key):
            with suppress(LookupError, TypeError, ValueError):  # The source has no such section.
                section: Any = stated
                for step in steps:
                    section = section[int(step) if isinstance(section, list) else step]
                sections[".".join(steps)] = section
    return sections


def _stands_alone(key: str) -> bool:
    section, *inner = key.split(".")
    if section == "model":
        return False
    return not inner or section == "labels" or (section == "data" and len(inner) == 1)
