"""What is kept between runs: plans built on this machine, kernel timings and compiled kernels."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from vit_deploy import progress
from vit_deploy.artefact.spec import BatchProfile
from vit_deploy.engine.gpus import Gpu
from vit_deploy.engine.library import Library
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError
from vit_deploy.system.files import cache_folder, publish, sha256_of, staging, write_atomically

T = TypeVar("T")

_DIGEST_BYTES = 32
# The ways from an ONNX model down to its tensors' external data, by the field numbers of onnx.proto.
_ONNX_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {13: "external_data"},
}


class KernelCache:
    """One of TensorRT's own caches. It only saves time, so a damaged or unwritable one is no error."""

    def __init__(self, kind: str, library: Library, gpu: Gpu, *identity: object) -> None:
        self._path = _entry(kind, library, gpu, *identity).with_suffix(".cache")

    def read(self) -> bytes:
        try:
            stored = self._path.read_bytes()
        except OSError:
            return b""
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == digest else b""

    def update(self, serialize: Callable[[bytes], bytes | None]) -> None:
        """Replace the content by `serialize(the latest content)`, while other processes wait."""
        try:
            with _locked(self._path):
                latest = self.read()
                if (buffer := serialize(latest)) is not None and (content := bytes(buffer)) != latest:
                    write_atomically(self._path, hashlib.sha256(content).digest() + content)
        except VitDeployError as error:
            progress.note(f"TensorRT's cache was not saved. {error}")


def open_cached_plan(
    library: Library,
    gpu: Gpu,
    graph_hash: str,
    profile: BatchProfile,
    settings: Mapping[str, object],
    *,
    build: Callable[[Path], object],
    open_plan: Callable[[Path, bool], T],
) -> T:
    """Open the cached plan, which exactly one of many processes builds.

    `open_plan` is told whether the plan is new. A new one enters the cache only if that call returns.
    """
    plan = _entry("engines", library, gpu, graph_hash, profile.opt, profile.max, settings).with_suffix(".plan")
    checksum = plan.with_suffix(".sha256")

    def is_whole() -> bool:
        try:
            return checksum.read_bytes() == sha256_of(plan).encode()
        except OSError:
            return False

    if is_whole():  # needs no lock, so that a read-only cache serves too
        with suppress(BadInput):
            return open_plan(plan, False)
    with _locked(plan):
        if is_whole():
            with suppress(BadInput):  # whole, yet TensorRT refuses it, as it may after a driver update
                return open_plan(plan, False)
        with staging(plan) as folder:
            build(folder / plan.name)
            opened = open_plan(folder / plan.name, True)
            write_atomically(folder / checksum.name, sha256_of(folder / plan.name).encode())
            publish([folder / plan.name, folder / checksum.name], plan.parent)
    return opened


def hash_foreign_graph(path: Path) -> str:
    """What `Manifest.graph_hash` is for our own graphs: it covers the external weights too."""
    return "+".join(map(sha256_of, [path, *external_weights(path)]))


def external_weights(path: Path) -> list[Path]:
    """Returns the weight files that an ONNX file names. It needs no onnx package, which servers do not have."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    def locations(kind: str, message: bytes) -> Iterator[str]:
        parsed = Empty.FromString(message)
        fields = [(field.field_number, field.data) for field in UnknownFieldSet(parsed)]
        if kind == "external_data":
            yield from (os.fsdecode(value) for number, value in fields if number == 2 and (1, b"location") in fields)
        for number, value in fields:
            if isinstance(value, bytes) and (inner := _ONNX_FIELDS.get(kind, {}).get(number)):
                yield from locations(inner, value)

    try:
        files = [path.parent / location for location in sorted(set(locations("model", path.read_bytes())))]
    except DecodeError:  # TensorRT's parser will say what is wrong
        return []
    return list(filter(os.path.isfile, files))


def _entry(kind: str, library: Library, gpu: Gpu, *identity: object) -> Path:
    key = repr((library.version, gpu.name, gpu.compute_capability, *identity))
    return cache_folder() / kind / f"{library.name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path.with_suffix(".lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise MachineLacks(
            f"Cannot write the cache {path.parent}: {error.strerror}.\nSet VIT_DEPLOY_CACHE to a writable folder."
        ) from error
    try:
        yield
    finally:
        lock.release()
