"""Reads what torch.save wrote, running none of it. A trainer's bookkeeping objects are read as inert stand-ins."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from vit_deploy.errors import BadInput

# What training scripts keep beside their weights. None of these is imported or called.
_BOOKKEEPING = re.compile(
    r"(numpy|pathlib|datetime|collections|typing|types|enum|decimal|fractions|omegaconf|easydict|addict|yacs|box"
    r"|ml_collections|mmengine|mmcv|lightning|lightning_fabric|pytorch_lightning|transformers|accelerate|torch\.optim)\..*"
    r"|((builtins|__builtin__)\.)?(getattr|bool|int|long|float|str|unicode|list|tuple|dict|range|xrange|slice|frozenset)"
)
_MOST_KINDS = 100
_CURE = "Save the tensors alone, with torch.save(model.state_dict(), path) or as safetensors."


class _Inert:
    def __new__(cls, *arguments: object) -> Any:
        return super().__new__(cls)

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertMapping:
    """PyTorch's reader fills only real dictionaries."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def unpickle(path: Path) -> object:
    replaced: list[str] = []
    while True:  # PyTorch names one missing kind of object at a time
        try:
            contents = _load(path, replaced)
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            needed = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
            if (
                needed
                and _BOOKKEEPING.fullmatch(needed[1])
                and needed[1] not in replaced
                and len(replaced) < _MOST_KINDS
            ):
                replaced.append(needed[1])
                continue
            if needed or replaced:
                raise _could_run_code(path, needed[1] if needed else replaced[-1]) from error
            if "TorchScript" in str(error):
                raise BadInput(f"{path} is a TorchScript program, not a state dict.\n{_CURE}") from error
            raise BadInput(
                f"{path} is damaged, truncated or not a PyTorch checkpoint.\nCopy or save it again."
            ) from error
        if isinstance(contents, _Inert):
            raise _could_run_code(path, replaced[0])
        return contents


def _load(path: Path, replaced: list[str]) -> object:
    stand_ins: list[Any] = [
        (type("StandIn", (_InertMapping if re.search(r"(dict|CfgNode|Box)$", name, re.I) else _Inert,), {}), full)
        for name in replaced
        for full in [name if "." in name else f"builtins.{name}"]
    ]
    with torch.serialization.safe_globals([argparse.Namespace, *stand_ins]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _could_run_code(path: Path, kind: str) -> BadInput:
    return BadInput(f"{path} holds a Python object ({kind}), and loading it could run code.\n{_CURE}")
