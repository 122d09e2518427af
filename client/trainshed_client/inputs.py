"""A job's inputs as a folder, with a config that runs the job again."""

import re
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_core import to_json

from trainshed_client.artifact_paths import paths_inside
from trainshed_client.errors import Invalid, TrainshedError
from trainshed_client.packing import Parcel
from trainshed_core.config.parsing import parse_config_text
from trainshed_core.config.uploads import replace_uploads
from trainshed_core.config.writing import to_yaml
from trainshed_core.folders import folder_mark
from trainshed_core.schemas.provenance import JobInput, Provenance

CONFIG, PROVENANCE, INPUTS = "config.yaml", "provenance.json", "inputs"


def save_inputs(
    config: bytes, provenance: Provenance, folder: Path, download: Callable[[str, Path], object]
) -> list[Path]:
    """`config` is YAML, and its file is given first. `download(sha256, file)` saves an upload."""
    # Files that are there already would be sent along with the code when it runs again.
    for name in (CONFIG, PROVENANCE, INPUTS):
        if (folder / name).exists():
            raise Invalid.of({"--output": f"{folder / name} is there already; give another folder"})
    folder.mkdir(parents=True, exist_ok=True)
    places: dict[str | None, Path] = {}
    with TemporaryDirectory(dir=folder) as draft:
        for upload in provenance.inputs:
            if upload.uploaded and upload.sha256 not in places:
                below = Path(draft, INPUTS, re.sub(r"[^\w.-]", "_", upload.field)[:100])
                if below.exists():  # Keys that differ only in what a file's name cannot hold.
                    below = below.with_name(f"{below.name}-{len(places)}")
                places[upload.sha256] = _save(upload, below, download).relative_to(draft)
        if places:
            Path(draft, INPUTS).rename(folder / INPUTS)
    values = parse_config_text(config)
    values.pop("priority", None)
    values = replace_uploads(values, lambda _, sha256: f"./{places[sha256].as_posix()}")
    (folder / CONFIG).write_text(to_yaml(values), encoding="utf-8")
    (folder / PROVENANCE).write_bytes(to_json(provenance, indent=2))
    return [folder / CONFIG, folder / PROVENANCE, *(folder / place for place in places.values())]


def _save(upload: JobInput, folder: Path, download: Callable[[str, Path], object]) -> Path:
    """The file, or the folder that it was packed from."""
    assert upload.sha256 is not None
    [file] = paths_inside(folder, [upload.name])
    download(upload.sha256, file)
    if Parcel(file).sha256() != upload.sha256:
        raise TrainshedError(f"{upload.name} has changed in the service's storage")
    with file.open("rb") as stream:
        start = stream.read(2 * tarfile.BLOCKSIZE)
    if start not in (folder_mark(wrapped=False), folder_mark(wrapped=True)):
        return file
    is_wrapped = start == folder_mark(wrapped=True)
    packed = file.rename(folder.with_name(f".{folder.name}.tar"))
    target = folder if is_wrapped else folder / file.stem
    with tarfile.open(packed, "r:") as archive:
        members = {each.name: each for each in archive if each.isfile() and not each.issparse()}
        for path, name in paths_inside(target, members).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            source = archive.extractfile(members[name])
            assert source is not None
            with source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
            path.chmod(path.stat().st_mode | members[name].mode & 0o111)
    packed.unlink()
    return next(folder.iterdir(), folder) if is_wrapped else target
