"""Makes a job's model of a checkpoint's files: one plain file, or a `from_pretrained` folder."""

import tarfile
from collections.abc import Mapping

from msgspec import DecodeError, json

from trainshed_core.tensor_files import (
    MODEL,
    PRETRAINED_FILE,
    BadTensorFileError,
    Content,
    Index,
    Pretrained,
    Read,
    Span,
    assemble,
    plain_name,
    read_index,
    size_of,
)
from trainshed_service.errors import NotFound

_CONFIGS = {"config.json", "generation_config.json", "adapter_config.json"}
_MAX_NOTE_BYTES = 64 * 2**20
_TRAINER_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "trainer_state", "training_args")
"""How the files begin that the Hugging Face `Trainer` saves beside a model."""


def pretrained_folder(sizes: Mapping[str, int], read: Read) -> dict[str, Content]:
    """Its files by name. `sizes` has those of the checkpoint."""
    if _CONFIGS.intersection(sizes):  # A script has called `save_pretrained` itself.
        names = (name for name in sizes if "/" not in name and not name.startswith(_TRAINER_STATE))
        return {name: [Span(name, 0, sizes[name])] for name in names}
    if PRETRAINED_FILE not in sizes:
        raise _none("its checkpoint holds no model of transformers or PEFT with its config")
    text = read(Span(PRETRAINED_FILE, 0, min(sizes[PRETRAINED_FILE], _MAX_NOTE_BYTES)))
    stored = read_index(MODEL, sizes, read).tensors
    try:
        note = json.decode(text, type=Pretrained)
        tensors = {name: stored[stored_name] for name, stored_name in note.names.items()}
    except (DecodeError, KeyError) as error:
        raise BadTensorFileError(f"{PRETRAINED_FILE} does not fit the model: {error}") from None
    if note.problem:
        raise _none(note.problem[:1000])
    weights = plain_name("adapter_model" if note.adapter else MODEL)
    files: dict[str, Content] = {n: [t.encode()] for n, t in note.files.items() if n in _CONFIGS}
    return files | {weights: assemble(Index({"format": "pt"}, tensors), sizes)}


def as_tar(files: Mapping[str, Content]) -> Content:
    """Uncompressed and undated, so that its size and every byte are known before it is sent."""
    content: Content = []
    for name, parts in sorted(files.items()):
        entry = tarfile.TarInfo(name)
        entry.size = size_of(parts)
        content += [entry.tobuf(), *parts, bytes(-entry.size % tarfile.BLOCKSIZE)]
    return [*content, bytes(2 * tarfile.BLOCKSIZE)]


def _none(why: str) -> NotFound:
    return NotFound(
        f"the job has no folder for `from_pretrained`: {why}. Leave out `format` to get its "
        "weights as one safetensors file"
    )
