"""What `Storage` needs of S3 beyond fsspec's common calls."""

import io
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, BinaryIO

from fsspec.asyn import sync

MAX_PARTS = 10_000
"""The most parts that S3 takes for one object."""
_COPY_PART_BYTES = 50 * 2**20  # s3fs's own
_MAX_STREAMS = 1000


def part_bytes(size: int, least: int) -> int:
    """How large parts must be for an object of `size` bytes."""
    return max(least, -(-size // MAX_PARTS))


class S3:
    """Paths are s3fs's: the bucket, then the key."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_Stream(self._streaming_fs, path))

    def copy(self, source: str, target: str) -> None:
        part = part_bytes(self._fs.size(source), _COPY_PART_BYTES)
        # s3fs takes `block` only for a file that it copies in parts.
        self._fs.cp_file(source, target, **({"block": part} if part > _COPY_PART_BYTES else {}))

    def abort_uploads(self, prefix: str, begun_before: datetime | None) -> None:
        """Drop the parts of unfinished uploads, which no listing shows and S3 keeps for ever."""
        bucket, _, key = prefix.partition("/")
        markers: dict[str, str] = {}
        while True:
            try:
                page = self._fs.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=key, **markers
                )
            except FileNotFoundError:  # Some servers answer NoSuchUpload for an empty list.
                return
            for upload in page.get("Uploads", []):
                if begun_before is None or upload["Initiated"] < begun_before:
                    with suppress(FileNotFoundError):
                        self._fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])
            if not page.get("IsTruncated"):
                return
            markers = {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}

    @cached_property
    def _streaming_fs(self) -> Any:
        """Each stream holds a connection, so ten slow readers would use up the common pool."""
        config = {**self._fs.config_kwargs, "max_pool_connections": _MAX_STREAMS}
        return type(self._fs)(**{**self._fs.storage_options, "config_kwargs": config})


class _Stream(io.RawIOBase):
    """An object, read through one request. Like an open file, that outlasts its deletion.

    s3fs's own file asks for each block anew, and so breaks off once the object is gone.
    """

    def __init__(self, fs: Any, path: str) -> None:
        self._fs, self._position = fs, 0
        self._body: Any = None
        self._bucket, _, self._key = path.partition("/")
        self._size: int = self._request()["ContentLength"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._position = position
            if position < self._size:
                self._request()
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        try:
            data = sync(self._fs.loop, self._body.read, len(buffer))
        except Exception:  # S3 hangs up on a reader that pauses; each HTTP library says so its way.
            self._request()
            data = sync(self._fs.loop, self._body.read, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _request(self) -> Any:
        self._hang_up()
        rest = {"Range": f"bytes={self._position}-"} if self._position else {}
        answer = self._fs.call_s3("get_object", Bucket=self._bucket, Key=self._key, **rest)
        self._body = answer["Body"]
        return answer

    def _hang_up(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            self._fs.loop.call_soon_threadsafe(body.close)
