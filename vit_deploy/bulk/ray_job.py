"""Bulk prediction on Ray Data. A row of the dataset is a chunk of files, and comes back as their answers."""

import dataclasses
import logging
import math
import pickle
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from vit_deploy import progress
from vit_deploy.artefact.manifest import write_manifest
from vit_deploy.artefact.targets import CPU, CUDA, TARGETS
from vit_deploy.bulk.ray_cluster import connected
from vit_deploy.bulk.rows import File, stamp_of
from vit_deploy.bulk.shards import Reader
from vit_deploy.bulk.worker import AnsweredBatch, PredictJob, Worker
from vit_deploy.errors import MachineLacks, VitDeployError, writing
from vit_deploy.images.batches import batched
from vit_deploy.system.files import printable

_CPUS_PER_ACTOR = 4  # at most: several small sessions outrun one wide one
_BATCHES_PER_CHUNK = 8  # at most: a chunk is redone when its worker dies
_CHUNKS_PER_DATASET = 4096  # bounds the memory of this process; actors start afresh for each dataset
_FILES_PER_MESSAGE = 8
_SENDING_THREADS = 4
_STOPPING_S = 5.0


class Remote(NamedTuple):
    """What workers on other machines need."""

    artefact: dict[str, Any]  # its files in Ray's object store, by name
    sender: Any  # an actor on the machine where the command was given


class Pool(NamedTuple):
    actors: int
    cpus: int  # each
    gpus: int


def run_on_ray(where: str, job: PredictJob, files: Iterable[File], count: int) -> Generator[AnsweredBatch, None, None]:
    """Answers come in any order. Workers read the files that they can reach, and are sent the rest, and the model."""
    needs_gpu = job.manifest.plan is not None or job.decode == "gpu" or bool(job.backend and job.backend.on_gpu)
    likes_gpu = needs_gpu or (job.backend is None and TARGETS[job.manifest.target].on_gpu)
    with connected(where, gpus=likes_gpu) as ray:
        _quieten(ray)
        pool = plan_pool([node["Resources"] for node in ray.nodes() if node["Alive"]], likes_gpu, needs_gpu)
        if not pool.gpus:  # Ray leaves every GPU visible to an actor that asked for none
            job = dataclasses.replace(job, backend=job.backend or CPU)
        backend = job.backend.name if job.backend else job.manifest.plan.library if job.manifest.plan else CUDA.name
        batch = job.manifest.bulk_batch(backend)  # chunks are whole batches, the same ones as in one process
        chunk = batch * max(1, min(_BATCHES_PER_CHUNK, count // (4 * pool.actors * batch)))
        if job.columns.files and where != "local":  # a worker that cannot reach the folders holds a chunk's files
            chunk = batch
        pool = pool._replace(actors=min(pool.actors, math.ceil(count / chunk)))
        progress.inform(f"Ray actors: {pool.actors}, each with {pool.cpus} CPU and {pool.gpus} GPU.")
        remote = None if where == "local" else Remote(_ship(ray, job), _start_sender(ray))
        told = False
        for chunks in batched(batched(files, chunk), _CHUNKS_PER_DATASET):
            try:
                for finished, sent in _run_dataset(ray, chunks, job, pool, remote):
                    if sent and not told:
                        told = True
                        progress.note(
                            f"A worker does not see the same {sent}, so such files are sent from this machine. "
                            "A disk that every node mounts at the same path is faster."
                        )
                    yield from finished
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
    names = [job.engine.name, *job.manifest.external_data, *job.manifest.text_files]
    return {name: ray.put(np.asarray(np.memmap(job.engine.with_name(name), np.uint8, "r"))) for name in names}


def _start_sender(ray: ModuleType) -> Any:
    sender = ray.remote(_Sender).options(
        num_cpus=0,  # a head node often offers none
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        max_concurrency=_SENDING_THREADS,
        max_restarts=-1,
        max_task_retries=-1,
    )
    return sender.remote()


def _run_dataset(
    ray: ModuleType, chunks: list[list[File]], job: PredictJob, pool: Pool, remote: Remote | None
) -> Iterator[tuple[list[AnsweredBatch], str | None]]:
    """Each chunk's answers, and a file of it that had to be sent."""
    dataset = ray.data.from_items([{"chunk": pickle.dumps(chunk)} for chunk in chunks], override_num_blocks=len(chunks))
    dataset = dataset.map_batches(
        _Actor,
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=pool.actors),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        fn_constructor_args=(job, max(pool.cpus, 1), remote),
    )
    with _until_its_threads_end(
        dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    ) as tables:
        for outcome in chain.from_iterable(map(_unpack, tables)):
            if isinstance(outcome, VitDeployError):
                raise outcome
            yield outcome


@contextmanager
def _until_its_threads_end(batches: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """Left early, Ray Data's threads read on, and one that outlives the connection ends the process in silence."""
    earlier, tables = set(threading.enumerate()), (table for table in batches)
    try:
        yield tables
    except BaseException:
        tables.close()
        deadline = time.monotonic() + _STOPPING_S
        for thread in set(threading.enumerate()) - earlier:
            with suppress(RuntimeError, AssertionError):  # Python cannot wait for one that native code started
                thread.join(max(deadline - time.monotonic(), 0))
        raise


def _pack(value: object) -> Any:
    import pyarrow as pa

    return pa.table({"chunk": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpack(table: Any) -> list[Any]:
    return [pickle.loads(cell.as_buffer()) for cell in table["chunk"]]


class _Sender:
    def __init__(self) -> None:
        self._thread = threading.local()

    def with_contents(self, files: list[File]) -> list[File] | VitDeployError:
        if not hasattr(self._thread, "reader"):
            self._thread.reader = Reader()
        try:
            return [self._thread.reader.with_content(file) for file in files]
        except VitDeployError as error:
            return error


class _Actor:
    """Our own errors come back as results, so that they keep their message and exit status and are not retried."""

    def __init__(self, job: PredictJob, threads: int, remote: Remote | None) -> None:
        self._worker: Worker | VitDeployError
        self._remote = remote
        try:
            self._worker = _worker_from_store(job, threads, remote.artefact) if remote else Worker(job, threads)
        except VitDeployError as error:
            self._worker = error

    def __call__(self, table: Any) -> Any:
        if isinstance(self._worker, VitDeployError):
            return _pack(self._worker)
        files = [file for chunk in _unpack(table) for file in chunk]
        stamps = (
            {location: stamp_of(location) for location in {file.location for file in files}} if self._remote else {}
        )
        unseen = [file for file in files if stamps.get(file.location, file.stamp) != file.stamp]
        sent, positions = self._sent(unseen), {file.position for file in unseen}
        try:
            finished = list(self._worker.run(next(sent) if file.position in positions else file for file in files))
        except VitDeployError as error:
            return _pack(error)
        return _pack((finished, printable(unseen[0].location) if unseen else None))

    def _sent(self, files: list[File]) -> Iterator[File]:
        """All are asked for at once, so that they arrive while the first ones are decoded."""
        import ray

        assert self._remote
        messages = [self._remote.sender.with_contents.remote(some) for some in batched(files, _FILES_PER_MESSAGE)]
        while messages:
            if isinstance(received := ray.get(messages.pop(0)), VitDeployError):
                raise received
            yield from received


def _worker_from_store(job: PredictJob, threads: int, shipped: dict[str, Any]) -> Worker:
    import ray

    with tempfile.TemporaryDirectory(prefix="vit-deploy-", ignore_cleanup_errors=True) as folder:
        engine = Path(folder, job.engine.name)
        with writing(folder):
            for name, reference in shipped.items():
                engine.with_name(name).write_bytes(ray.get(reference).data)
        write_manifest(engine, job.manifest)
        return Worker(dataclasses.replace(job, engine=engine), threads)
