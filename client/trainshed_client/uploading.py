"""Sending a file or folder, unless the service has it already."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from trainshed_client.errors import NotFound
from trainshed_client.transport import Transport
from trainshed_core.schemas.jobs import Upload

if TYPE_CHECKING:
    from trainshed_client.packing import Parcel

ASK_FIRST_BYTES = 2**20
"""From this size on, it pays to ask the service whether it has a file before sending it."""

OnProgress = Callable[[str, int, int], object]
"""Called with an upload's name, the bytes sent so far and the bytes in all."""


def send(transport: Transport, parcel: "Parcel", on_progress: OnProgress | None) -> Upload:
    query = {"filename": parcel.name.encode(errors="replace").decode()}
    if parcel.size >= ASK_FIRST_BYTES:
        with suppress(NotFound):
            return transport.call(Upload, "GET", f"/v1/uploads/{parcel.sha256()}", query)

    def body() -> Iterator[bytes]:
        sent = 0
        for chunk in parcel.chunks():
            yield chunk
            sent += len(chunk)
            if on_progress:
                on_progress(parcel.name, min(sent, parcel.size), parcel.size)

    headers = {"Content-Type": "application/octet-stream"}
    if not parcel.is_folder:  # This lets the service refuse a file that is too large at once.
        headers["Content-Length"] = str(parcel.size)
    return transport.call(Upload, "POST", "/v1/uploads", query, body=body, headers=headers)
