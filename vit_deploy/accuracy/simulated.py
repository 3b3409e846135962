"""A graph with its narrow type's rounding written out, as a `Model` on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from vit_deploy.artefact.manifest import Manifest
from vit_deploy.artefact.targets import CPU, Target
from vit_deploy.graph import storage
from vit_deploy.graph.narrow import with_rounding
from vit_deploy.runtime.backend import Arrays, Backend
from vit_deploy.runtime.model import Model
from vit_deploy.system.cpus import cpu_name


class _Simulation(Backend):
    name = CPU.name

    def __init__(self, runner: storage.Runner, manifest: Manifest) -> None:
        self._runners = [runner]
        self.device_name, self.max_batch = cpu_name(), manifest.batch.max
        self.input, self.outputs = manifest.input, manifest.output_tensors
        self.sizes = manifest.preprocessing.sizes

    @staticmethod
    def require(target: Target) -> None:
        pass

    def run(self, batch: NDArray[Any]) -> Arrays:
        return self._runners[0](batch)

    def close(self) -> None:
        self._runners.clear()


@contextmanager
def simulated_model(path: Path, manifest: Manifest, within: Path | None = None) -> Iterator[Model]:
    """For a type that ONNX Runtime's CPU provider cannot run at all."""
    with storage.reopened(path, within) as (graph, scratch):
        runner = scratch.open(with_rounding(graph, manifest.float_type))
        with Model(path, _Simulation(runner, manifest), manifest, None) as model:
            yield model
