"""Reads what torch.save wrote, running none of it. Every object but the tensors is read as an inert stand-in."""

import argparse
import pickle
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

from vit_deploy.errors import BadInput

# torch.save writes these under their Python 2 names.
_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "xrange": "range", "unicode": "str", "long": "int"}
_NEWEST_PROTOCOL = 3
_PICKLES_IN_OLD_FORMAT = 4  # a magic number, a version, facts about the machine, and then the contents
_CURE = "Save the tensors alone, with torch.save(model.state_dict(), path) or as safetensors."


class _Inert:
    def __new__(cls, *arguments: object) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


class _InertMapping:
    """PyTorch's reader fills only real dictionaries."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def unpickle(path: Path) -> object:
    names = [name for name in _names_in(path) if name != "argparse.Namespace"]
    stand_ins: list[Any] = [
        (type(name, (_InertMapping if re.search(r"(?i)(dict|CfgNode|Box)$", name) else _Inert,), {}), name)
        for name in names
    ]
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except MemoryError:
        raise
    except Exception as error:  # a pickle can make the reader raise nearly anything
        if not isinstance(error, pickle.UnpicklingError):
            raise _damaged(path) from error
        raise BadInput(
            f"PyTorch's safe loader cannot read {path}, and any other could run code from it: "
            f"{str(error.__context__ or error).partition('. ')[0]}.\n{_CURE}"
        ) from error
    if isinstance(contents, _Inert):
        kind = type(contents).__name__
        raise BadInput(f"{path} holds a Python object ({kind}), and loading it could run code.\n{_CURE}")
    return contents


def _names_in(path: Path) -> set[str]:
    """Returns the classes and functions that the file names, from its opcodes."""
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                return {name for _ in range(_PICKLES_IN_OLD_FORMAT) for name in _scan(file, path)}
        with zipfile.ZipFile(path) as archive:
            members = {Path(name).name: name for name in archive.namelist()}
            if "constants.pkl" in members:
                raise BadInput(f"{path} is a TorchScript program, not a state dict.\n{_CURE}")
            with archive.open(members["data.pkl"]) as file:
                return _scan(file, path)
    except (ValueError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise _damaged(path) from error


def _scan(file: IO[bytes], path: Path) -> set[str]:
    names = set()
    for opcode, argument, _ in pickletools.genops(file):
        if opcode.name == "PROTO" and int(str(argument)) > _NEWEST_PROTOCOL:
            raise BadInput(
                f"{path} was saved with pickle protocol {argument}, which PyTorch's safe loader cannot read.\n"
                "Save it again with the default pickle_protocol, or as safetensors."
            )
        if opcode.name == "GLOBAL":
            names.add(".".join(_RENAMED.get(part, part) for part in str(argument).split(" ")))
    return names


def _damaged(path: Path) -> BadInput:
    return BadInput(f"{path} is damaged, truncated or not a PyTorch checkpoint.\nCopy or save it again.")
