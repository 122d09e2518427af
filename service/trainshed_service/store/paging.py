"""Pages of a sorted list, forwards and backwards.

A cursor names a row's place in the order, not its position, so rows that are added or removed
between two requests make no other row repeat or go missing.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import DecodeError, Meta, msgpack
from sqlalchemy import ColumnElement, Connection, Select, func, null

from trainshed_service.errors import Invalid
from trainshed_service.store.values import storable

_Place = tuple[str, str | float | None, Annotated[int, Meta(ge=0, lt=2**31)]]
"""What a cursor holds: the order's name, and a row's value and key."""


@dataclass(frozen=True)
class Order:
    """By `value`, with the rows that have none last, then by `key`."""

    name: str
    """As the request spells it. A cursor of another order is refused."""
    key: ColumnElement[int]
    key_descends: bool
    value: ColumnElement[Any] | None = None
    value_descends: bool = False

    @property
    def clauses(self) -> list[ColumnElement[Any]]:
        by_key = self.key.desc() if self.key_descends else self.key.asc()
        if self.value is None:
            return [by_key]
        by_value = self.value.desc() if self.value_descends else self.value.asc()
        return [by_value.nulls_last(), by_key]

    def later_than(self, cursor: str, field: str, *, or_at: bool) -> ColumnElement[bool]:
        value, key = self._read(cursor, field)
        by_key = self.key < key if self.key_descends else self.key > key
        if or_at:
            by_key |= self.key == key
        if self.value is None:
            return by_key
        if value is None:
            return self.value.is_(None) & by_key
        by_value = self.value < value if self.value_descends else self.value > value
        return self.value.is_(None) | by_value | ((self.value == value) & by_key)

    def cursor(self, key: int, value: Any) -> str:
        return urlsafe_b64encode(msgpack.encode((self.name, value, key))).decode().rstrip("=")

    def _read(self, cursor: str, field: str) -> tuple[str | float | None, int]:
        refusal = Invalid({field: "not a cursor of this list and sort; pass one that it gave"})
        try:
            name, value, key = msgpack.decode(urlsafe_b64decode(cursor + "=="), type=_Place)
        except (DecodeError, ValueError):
            raise refusal from None
        by_text = self.value is not None and self.value.type.python_type is str
        if name != self.name or (value is not None and isinstance(value, str) != by_text):
            raise refusal
        return storable(value) if isinstance(value, str) else value, key


@dataclass(frozen=True)
class Page:
    keys: Sequence[int]
    place: dict[str, Any]
    """The fields that every `Paged` answer has."""


def read_page(
    connection: Connection,
    rows: Select[Any],
    order: Order,
    after: str | None,
    before: str | None,
    limit: int,
) -> Page:
    """The keys of the `limit` of `rows` that follow the cursor `after`, or precede `before`."""
    if after and before:
        raise Invalid({"before": "give `after` or `before`, not both"})

    def count(query: Select[Any]) -> int:
        counting = query.with_only_columns(func.count(), maintain_column_froms=True)
        return connection.execute(counting).scalar_one()

    total, offset = count(rows), 0
    if after:
        offset = total - count(rows.where(order.later_than(after, "after", or_at=False)))
    elif before:
        end = total - count(rows.where(order.later_than(before, "before", or_at=True)))
        offset, limit = max(end - limit, 0), min(limit, end)
    query = rows.with_only_columns(order.key, null() if order.value is None else order.value)
    found = connection.execute(query.order_by(*order.clauses).offset(offset).limit(limit)).all()
    place = {
        "total": total,
        "offset": offset,
        "previous": order.cursor(*found[0]) if found and offset else None,
        "cursor": order.cursor(*found[-1]) if found and offset + len(found) < total else None,
    }
    return Page([key for key, _ in found], place)
