"""Reads weight files safely, one tensor at a time, so that only the tensors in use take memory."""

import argparse
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import safetensors
from torch import Tensor

from vit_deploy.errors import BadInput
from vit_deploy.sources.repository import Config, Folder, Repository, read_config
from vit_deploy.sources.weights.pickles import unpickle

# Each function returns a tensor in its stored type, which may still share memory with a file or a caller's model.
Stored = dict[str, Callable[[], Tensor]]

MODEL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)
ADAPTER_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pth.tar")
_TRAINER_STATE = re.compile(r"\.|training_args|optimizer|scheduler|rng_state|scaler")
_MAX_NESTING = 4


class Contents(NamedTuple):
    tensors: Stored
    args: Config  # the training script's options, as timm's saves them


def is_weights_file(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def read_repository(repository: Repository, names: Sequence[str], skip: str) -> Contents:
    """Reads the first of the named files, or a folder's only weights. Shards that hold only `skip` are not fetched."""
    path = repository.find(*names)
    if path is None and isinstance(repository, Folder):
        found = [file for file in sorted(repository.path.iterdir()) if is_weights_file(file)]
        found = [file for file in found if not _TRAINER_STATE.match(file.name)]
        if len(found) > 1:
            listed = ", ".join(file.name for file in found)
            raise BadInput(f"{repository.name} holds several weight files: {listed}.\nChoose one with `weights`.")
        path = found[0] if found else None
    if path is None:
        raise BadInput(f"{repository.name} has no weights ({names[0]} or the like).\nName them with `weights`.")
    return read_file(path, repository, skip)


def read_file(path: Path, repository: Repository, skip: str) -> Contents:
    """Reads one file, or the shards that an index names."""
    if path.suffix.lower() != ".json":
        return _read_tensors(path)
    shards = read_config(path).get("weight_map")
    if not isinstance(shards, dict):
        raise BadInput(f"{path} is not an index of weight shards: it has no weight_map.")
    stored: Stored = {}
    for name in sorted({str(name) for key, name in shards.items() if not re.search(skip, key)}):
        shard = repository.find(name) if PurePosixPath(name).name == name else None
        if shard is None:
            raise BadInput(f"The shard {name}, which {path.name} names, is missing from {repository.name}.")
        stored |= _read_tensors(shard).tensors
    return Contents(stored, {})


def in_memory(contents: object) -> Contents:
    """Returns the tensors of a state dict, or of nested ones, under dotted names."""
    args = contents.get("args") if isinstance(contents, Mapping) else None
    args = vars(args) if isinstance(args, argparse.Namespace) else args
    tensors = {name: tensor.detach for name, tensor in _flatten(contents, "", _MAX_NESTING)}
    return Contents(tensors, dict(args) if isinstance(args, Mapping) else {})


def _flatten(contents: object, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(contents, Mapping) and depth:
        for key, value in contents.items():
            if isinstance(value, Tensor):
                yield f"{prefix}{key}", value
            elif not re.search("optim|scheduler|scaler", str(key)):
                yield from _flatten(value, f"{prefix}{key}.", depth - 1)


def _read_tensors(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise BadInput(f"Cannot read the weights {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the weights.\nRun `git lfs pull` in its repository.")
    if start[8:9] == b"{" or path.suffix.lower() == ".safetensors":
        return Contents(_read_safetensors(path), {})
    return in_memory(unpickle(path))


def _read_safetensors(path: Path) -> Stored:
    def read(name: str) -> Tensor:
        # Mapping the file afresh for each tensor keeps the pages already read out of this process's memory.
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(name)

    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (it is not iterable)
    except safetensors.SafetensorError as error:
        raise BadInput(f"{path} is damaged or truncated ({error}).\nCopy or download it again.") from error
