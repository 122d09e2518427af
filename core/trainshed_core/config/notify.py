"""The webhook that is told when a job or a sweep ends."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from trainshed_core.config.base import ONE_LINE, Section

Ending = Literal["succeeded", "failed", "cancelled"]


class Notify(Section):
    """A webhook to post the ending to. Only the owner and admins see this section."""

    url: Annotated[str, Field(max_length=4096, pattern=r"^https?://[^\x00-\x20\x7f]+$")]
    """Its host must be listed in the service's `TRAINSHED_WEBHOOK_HOSTS`."""
    on: Annotated[list[Ending], Field(min_length=1, max_length=3)] = Field(
        default=["failed", "succeeded"]
    )
    """The endings that are posted."""
    secret: Annotated[str, Field(min_length=1, max_length=200, pattern=ONE_LINE)] | None = None
    """The key that signs the body. Default: the service's."""

    @model_validator(mode="before")
    @classmethod
    def _on_may_have_become_true(cls, values: Any) -> Any:
        """A YAML 1.1 reader, such as PyYAML, makes the key `on` a boolean, and JSON then text."""
        if not isinstance(values, dict) or "on" in values:
            return values
        return {"on" if str(key).lower() == "true" else key: v for key, v in values.items()}
