"""What every part of the config is built from."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

MAX_COUNT = 2**53
"""The largest count of rows or iterations: what JSON carries exactly."""
ONE_LINE = r"^[^\x00-\x1f\x7f]*$"

Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0, le=1e30)]
Positive = Annotated[float, Field(gt=0, le=1e30)]
Real = Annotated[float, Field(ge=-1e30, le=1e30)]
Index = Annotated[int, Field(ge=0, le=MAX_COUNT)]
Glob = Annotated[str, Field(min_length=1, max_length=180, pattern=ONE_LINE)]
"""A name from `named_parameters()`, or a glob of such names."""
FILE_MARK = object()
File = Annotated[
    str, Field(min_length=1, max_length=4096, json_schema_extra={"format": "file"}), FILE_MARK
]
"""An upload ref, a path on the worker nodes, or an fsspec URL. The client uploads a local one."""


class Section(BaseModel):
    """A frozen part of the config that refuses unknown keys. Field docstrings become its docs."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )


class Python(Section):
    """A component that your own code builds."""

    type: Literal["python"]
    factory: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$", max_length=500)]
    """`module:callable`, from `code` or an installed package."""
    args: dict[str, JsonValue] = {}
    """Keyword arguments of the call. An upload ref among them arrives as a local path."""
