"""Reading weight files safely, one tensor at a time, so that only the tensors in use take memory."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from torch import Tensor

from vit_deploy.errors import BadInput
from vit_deploy.reference.pickles import unpickle
from vit_deploy.reference.repository import Folder, Repository, read_config
from vit_deploy.system.packages import require

# Each function returns a tensor in its stored type, which may still share memory with a file or a caller's model.
Stored = dict[str, Callable[[], Tensor]]

MODEL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINER_STATE = re.compile(r"training_args|optimizer|scheduler|rng_state|scaler")
_MAX_NESTING = 4


def has_usual_name(path: Path) -> bool:
    """Whether transformers, timm or PEFT would read this file with the configs beside it."""
    return path.name in MODEL_NAMES + ADAPTER_NAMES


def is_weights_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read_repository(
    repository: Repository, names: Sequence[str] = MODEL_NAMES + ADAPTER_NAMES, part: str = ""
) -> Stored:
    """`part` is in the name of every tensor that is wanted."""
    path = repository.find(*names)
    if path is None and isinstance(repository, Folder):
        files = sorted(repository.path.iterdir())
        found = [file for file in files if is_weights_file(file) and not _TRAINER_STATE.match(file.name)]
        found = [file for file in found if not file.name.startswith(".")]
        if len(found) > 1:
            names = ", ".join(file.name for file in found)
            raise BadInput(f"{repository.name} holds several weight files: {names}.\nChoose one with `weights`.")
        path = found[0] if found else None
    if path is None:
        raise BadInput(f"{repository.name} has no weights ({names[0]} or the like).\nName them with `weights`.")
    return {key: read for key, read in read_file(path, repository, part).items() if part in key}


def read_file(path: Path, repository: Repository | None = None, part: str = "") -> Stored:
    """One file, or all the shards that an index names."""
    if path.suffix.lower() != ".json":
        return _read_tensors(path)
    repository = repository or Folder(path.parent)
    shards = read_config(path).get("weight_map")
    if not isinstance(shards, dict):
        raise BadInput(f"{path} is not an index of weight shards: it has no weight_map.")
    stored: Stored = {}
    for name in sorted({str(name) for key, name in shards.items() if part in key}):
        shard = repository.find(name) if PurePosixPath(name).name == name else None
        if shard is None:
            raise BadInput(f"The shard {name}, which {path.name} names, is missing from {repository.name}.")
        stored |= _read_tensors(shard)
    return stored


def in_memory(contents: object) -> Stored:
    """The tensors of a state dict, or of nested ones, under dotted names."""
    return {name: tensor.detach for name, tensor in _flatten(contents, "", _MAX_NESTING)}


def _flatten(contents: object, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(contents, Mapping) and depth:
        for key, value in contents.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value
            elif not re.search("optim|scheduler|scaler", str(key)):
                yield from _flatten(value, f"{prefix}{key}.", depth - 1)


def _read_tensors(path: Path) -> Stored:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise BadInput(f"Cannot read the weights {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the weights.\nRun `git lfs pull` in its repository.")
    if start[8:9] == b"{" or path.suffix.lower() == ".safetensors":
        return _read_safetensors(path)
    return in_memory(unpickle(path))


def _read_safetensors(path: Path) -> Stored:
    safetensors = require("safetensors", "export")

    def read(name: str) -> Tensor:
        # Mapping the file afresh for each tensor keeps the pages already read out of this process's memory.
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(name)

    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is damaged or truncated ({error}).\nCopy or download it again.") from error
