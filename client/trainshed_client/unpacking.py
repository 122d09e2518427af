"""Saves a folder that the service sends as a tar."""

import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from trainshed_client.artifact_paths import paths_inside
from trainshed_client.errors import Invalid


def save_unpacked(folder: Path, download: Callable[[Path], Path]) -> list[Path]:
    """No file in `folder` is replaced until all have come. Its other files stay."""
    import tarfile  # Only this needs it, and every command would wait for it.

    if folder.exists() and not folder.is_dir():
        raise Invalid.of({"": f"{folder} is a file; give a folder"})
    folder.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=".trainshed-", dir=folder) as drafts,
        tarfile.open(download(Path(drafts, "all.tar"))) as archive,
    ):
        files = paths_inside(folder, (entry.name for entry in archive if entry.isfile()))
        for index, name in enumerate(files.values()):
            source = archive.extractfile(name)
            assert source is not None
            with Path(drafts, str(index)).open("wb") as draft:
                shutil.copyfileobj(source, draft)
        return [Path(drafts, str(index)).replace(file) for index, file in enumerate(files)]
