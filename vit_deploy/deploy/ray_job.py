"""Bulk prediction on Ray Data. A row of the dataset is a chunk of files, and comes back as their answers."""

import dataclasses
import logging
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from vit_deploy import progress
from vit_deploy.deploy.ray_cluster import connected
from vit_deploy.deploy.rows import File
from vit_deploy.deploy.worker import Finished, PredictJob, Worker
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError, writing
from vit_deploy.images.batches import batched
from vit_deploy.images.decode import naming_failures, open_file
from vit_deploy.manifest import write_manifest
from vit_deploy.targets import CPU, CUDA, TARGETS

_CPUS_PER_ACTOR = 4  # at most: several small sessions outrun one wide one
_BATCHES_PER_CHUNK = 8  # at most: a chunk is redone when its worker dies
_CHUNKS_PER_DATASET = 4096  # bounds the memory of this process; actors start afresh for each dataset


class Pool(NamedTuple):
    actors: int
    cpus: int  # each
    gpus: int


def run_on_ray(where: str, job: PredictJob, files: Iterable[File], count: int) -> Iterator[Finished]:
    """Answers come in any order. On the user's cluster the model and the images are sent: no disk need be shared."""
    needs_gpu = job.manifest.plan is not None or bool(job.backend and job.backend.on_gpu)
    likes_gpu = needs_gpu or (job.backend is None and TARGETS[job.manifest.target].on_gpu)
    with connected(where, gpus=likes_gpu) as ray:
        _quieten(ray)
        pool = plan_pool([node["Resources"] for node in ray.nodes() if node["Alive"]], likes_gpu, needs_gpu)
        if not pool.gpus:  # Ray leaves every GPU visible to an actor that asked for none
            job = dataclasses.replace(job, backend=job.backend or CPU)
        backend = job.backend.name if job.backend else job.manifest.plan.library if job.manifest.plan else CUDA.name
        batch = job.manifest.bulk_batch(backend)  # chunks are whole batches, the same ones as in one process
        chunk = batch * max(1, min(_BATCHES_PER_CHUNK, count // (4 * pool.actors * batch)))
        pool = pool._replace(actors=min(pool.actors, math.ceil(count / chunk)))
        progress.inform(f"Ray actors: {pool.actors}, each with {pool.cpus} CPU and {pool.gpus} GPU.")
        shipped = None if where == "local" else _ship(ray, job)
        for chunks in batched(batched(files, chunk), _CHUNKS_PER_DATASET):
            try:
                yield from _run_dataset(ray, chunks, job, pool, shipped)
            except VitDeployError:
                raise
            except Exception as error:
                lines = str(error).strip().splitlines() or [type(error).__name__]  # a remote traceback lies between
                raise MachineLacks(
                    f"The Ray job failed: {' ... '.join(lines[:1] + lines[1:][-1:])}\n"
                    "Every node needs this version of vit-deploy, with its backend, and memory for the model."
                ) from error


def plan_pool(nodes: Sequence[dict[str, float]], likes_gpu: bool, needs_gpu: bool) -> Pool:
    """One actor for each GPU, or else for each share of the CPUs."""
    with_gpus = [node for node in nodes if node.get("GPU", 0) >= 1]
    if likes_gpu and with_gpus:
        cpus = min(int(node.get("CPU", 0) // node["GPU"]) for node in with_gpus)
        return Pool(sum(int(node["GPU"]) for node in with_gpus), cpus, 1)
    if needs_gpu:
        raise MachineLacks(
            "The Ray cluster has no GPU.\nPass the .onnx file, with `backend='cpu'`, to run on its CPUs."
        )
    counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not counts:
        raise MachineLacks("The Ray cluster has no CPUs to offer.\nStart its worker nodes first.")
    share = max(1, min(_CPUS_PER_ACTOR, min(counts) // 2))
    return Pool(sum(cpus // share for cpus in counts), share, 0)


def _quieten(ray: ModuleType) -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _ship(ray: ModuleType, job: PredictJob) -> dict[str, Any]:
    """The artefact's files in Ray's object store, by name."""
    names = [job.engine.name, *job.manifest.external_data]
    return {name: ray.put(np.asarray(np.memmap(job.engine.with_name(name), np.uint8, "r"))) for name in names}


def _run_dataset(
    ray: ModuleType, chunks: list[list[File]], job: PredictJob, pool: Pool, shipped: dict[str, Any] | None
) -> Iterator[Finished]:
    dataset = ray.data.from_items([{"chunk": pickle.dumps(chunk)} for chunk in chunks], override_num_blocks=len(chunks))
    if shipped:
        dataset = dataset.map_batches(
            _with_contents,
            batch_size=1,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=min(pool.actors, 8)),
            num_cpus=0,  # a head node often offers none
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            fn_args=(Path.cwd(),),
        )
    dataset = dataset.map_batches(
        _Actor,
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=pool.actors),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        fn_constructor_args=(job, max(pool.cpus, 1), shipped),
    )
    for table in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for outcome in _unpack(table):
            if isinstance(outcome, VitDeployError):
                raise outcome
            yield from outcome


def _pack(value: object) -> Any:
    import pyarrow as pa

    return pa.table({"chunk": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpack(table: Any) -> list[Any]:
    return [pickle.loads(cell.as_buffer()) for cell in table["chunk"]]


def _with_contents(table: Any, folder: Path) -> Any:
    """Runs on the machine where the command was given, which has the images."""

    def with_content(file: File) -> File:
        try:
            with naming_failures(file.path, None), open_file(folder / file.path) as opened:
                return file._replace(content=opened.read())
        except BadInput as error:
            return file._replace(error=str(error))

    return _pack([with_content(file) for chunk in _unpack(table) for file in chunk])


class _Actor:
    """Our own errors come back as results, so that they keep their message and exit status and are not retried."""

    def __init__(self, job: PredictJob, threads: int, shipped: dict[str, Any] | None) -> None:
        self._worker: Worker | VitDeployError
        try:
            self._worker = _worker_from_store(job, threads, shipped) if shipped else Worker(job, threads)
        except VitDeployError as error:
            self._worker = error

    def __call__(self, table: Any) -> Any:
        if isinstance(self._worker, VitDeployError):
            return _pack(self._worker)
        try:
            return _pack(list(self._worker.run(file for chunk in _unpack(table) for file in chunk)))
        except VitDeployError as error:
            return _pack(error)


def _worker_from_store(job: PredictJob, threads: int, shipped: dict[str, Any]) -> Worker:
    import ray

    with tempfile.TemporaryDirectory(prefix="vit-deploy-", ignore_cleanup_errors=True) as folder:
        engine = Path(folder, job.engine.name)
        with writing(folder):
            for name, reference in shipped.items():
                engine.with_name(name).write_bytes(ray.get(reference).data)
        write_manifest(engine, job.manifest)
        return Worker(dataclasses.replace(job, engine=engine), threads)
