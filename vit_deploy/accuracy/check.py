"""Compares anything that turns pixels into outputs with the unmodified FP32 reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from vit_deploy import progress
from vit_deploy.accuracy.agreement import agreement_spec
from vit_deploy.accuracy.comparison import Comparison
from vit_deploy.accuracy.images import ImageSet, Pixels
from vit_deploy.accuracy.kinds import comparisons_for
from vit_deploy.artefact.outputs import OutputSpec
from vit_deploy.artefact.spec import Outputs, TensorSpec
from vit_deploy.errors import BadInput
from vit_deploy.graph.storage import Arrays
from vit_deploy.images import read_batch, to_model_input
from vit_deploy.images.sizes import Size
from vit_deploy.network.vit import Network
from vit_deploy.photos import PHOTOS
from vit_deploy.reference.checkpoint import Checkpoint
from vit_deploy.reference.onednn import fast_products
from vit_deploy.sources.blame import blaming
from vit_deploy.sources.pixels import normalise
from vit_deploy.sources.sizes import ONE_SIZE, proof_sizes, self_check_sizes, size_in_turn, small_size, spelt

Run = Callable[[NDArray[Any]], Arrays]
Comparisons = dict[str, Comparison]

BATCH = 4  # larger batches are no faster on a CPU, and need more memory
_REMEMBERED_BYTES = 256 << 20


class AccuracyCheck:
    """Reads images from disk as it needs them, and remembers a bounded amount of the reference's answers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        input: TensorSpec,
        outputs: Outputs,
        images: ImageSet,
        min_agreement: float | None = None,
        specs: dict[str, OutputSpec] | None = None,
    ) -> None:
        """`specs` are an artefact's, where it is judged again. Otherwise they are the checkpoint's."""
        self.specs = specs or checkpoint.specs(outputs)
        self.min_agreement = min_agreement
        self.checkpoint, self.input, self.outputs, self.images = checkpoint, input, outputs, images
        self.batch_size = 1 if checkpoint.preprocessing.sizes else BATCH  # of images that each keep their own size
        self._remembered: dict[tuple[int, ...], Arrays] = {}  # by row, height and width
        self._remembered_bytes = 0

    def __len__(self) -> int:
        return len(self.images.paths)

    def spread(self, limit: int | None) -> list[int]:
        """At most `limit` rows, evenly spaced: the first ones of a sorted folder may all be of one kind."""
        count = min(limit or len(self), len(self))
        return [index * len(self) // count for index in range(count)]

    def pixels(self, rows: Sequence[int], size: Size | None = None) -> Pixels:
        """Rows past the last image are distinct shifted and mirrored copies, to fill large batches.

        In a range, the images are stretched to `size`. By default one alone has its own, and several the typical one.
        """
        preprocessing = self.checkpoint.preprocessing
        if preprocessing.sizes and (size or len(rows) > 1):
            preprocessing = preprocessing.at(size or preprocessing.size)
        paths = [self.images.paths[row % len(self)] for row in rows]
        pixels = read_batch(paths, preprocessing)
        for index, row in enumerate(rows):
            if lap := row // len(self):
                shifted = np.roll(pixels[index], (3 * lap, 7 * lap + lap // 8), axis=(0, 1))
                pixels[index] = shifted[:, ::-1] if lap % 2 else shifted
        return pixels

    def model_input(self, pixels: Pixels) -> NDArray[Any]:
        return to_model_input(pixels, self.checkpoint.preprocessing, self.input)

    def inputs(self, rows: Sequence[int], size: Size | None = None) -> NDArray[Any]:
        return self.model_input(self.pixels(rows, size))

    @property
    def small_size(self) -> Size:
        return small_size(self.checkpoint.preprocessing)

    def across_the_range(self) -> list[tuple[list[int], Size]]:
        """Returns one image for each size at which a range is proved, and nothing for an export of one size."""
        preprocessing = self.checkpoint.preprocessing
        # The self-check's come first, so that the built-in photographs are run at them once for both.
        sizes = list(dict.fromkeys([*self_check_sizes(preprocessing)[len(PHOTOS) :], *proof_sizes(preprocessing)]))
        rows = self.spread(len(sizes))
        return [([rows[index % len(rows)]], size) for index, size in enumerate(sizes)]

    def reference(self, pixels: Pixels, taps: list[torch.Tensor] | None = None) -> Arrays:
        judge, device = self.checkpoint.accelerated
        source, size = self.checkpoint.source, (pixels.shape[1], pixels.shape[2])
        is_free = source and source.preprocessing.sizes
        blame = blaming(source.name, f"run at {spelt(size)}", ONE_SIZE) if source and is_free else nullcontext()
        with torch.no_grad(), full_fp32(), blame:
            normalised = normalise(torch.from_numpy(pixels).to(device), self.checkpoint.preprocessing)
            outputs = judge(normalised, self.outputs, taps)
        answers = {name: value.cpu().numpy() for name, value in outputs.items()}
        for name, values in answers.items():
            if not np.isfinite(values).all():
                raise BadInput(f"The original model's {name} holds NaN or infinity even in FP32. Check its weights.")
        return answers

    def expected(self, rows: Sequence[int], pixels: Pixels) -> Arrays:
        keys = {row: (row, *pixels.shape[1:3]) for row in rows}
        answers = {row: self._remembered[key] for row, key in keys.items() if key in self._remembered}
        missing = [index for index, row in enumerate(rows) if row not in answers]
        for chunk in chunks(missing, BATCH):
            computed = self.reference(pixels[chunk])
            for position, index in enumerate(chunk):
                answer = answers[rows[index]] = {name: values[position].copy() for name, values in computed.items()}
                if self._remembered_bytes < _REMEMBERED_BYTES:
                    self._remembered[keys[rows[index]]] = answer
                    self._remembered_bytes += sum(values.nbytes for values in answer.values())
        return {name: np.stack([answers[row][name] for row in rows]) for name in self.outputs.names}

    def sample(self) -> tuple[NDArray[Any], Arrays]:
        pixels = self.pixels(rows := self.spread(BATCH), self.small_size)
        return self.model_input(pixels), self.expected(rows, pixels)

    def compare(self, run: Run, description: str, limit: int | None = None, *, own_sizes: bool = False) -> Comparisons:
        return self.compare_each([run], description, limit, own_sizes=own_sizes)[0]

    def compare_each(
        self, runs: Sequence[Run], description: str, limit: int | None = None, *, own_sizes: bool = False
    ) -> list[Comparisons]:
        """Unless the images keep their `own_sizes`, some are taken at others, so that a choice suits a whole range."""
        found, chosen = [self.new_comparisons() for _ in runs], self.spread(limit)
        sizes = [] if own_sizes else proof_sizes(self.checkpoint.preprocessing)
        with progress.task(description, len(chosen)) as advance:
            for index, rows in enumerate(chunks(chosen, self.batch_size)):
                pixels = self.pixels(rows, size_in_turn(index, sizes))
                expected = self.expected(rows, pixels)
                for run, comparisons in zip(runs, found, strict=True):
                    actual = run(self.model_input(pixels))
                    for comparison in comparisons.values():
                        comparison.add_outputs(actual, expected)
                advance(len(rows))
        return found

    def new_comparisons(self) -> Comparisons:
        return comparisons_for({name: self.specs[name] for name in self.outputs.names})

    def judged(self, comparisons: Comparisons) -> list[Comparison]:
        return [comparison for name, comparison in comparisons.items() if name in self.outputs.judged]

    def misses(self, comparisons: Comparisons, min_cosine: float, *, confident: bool = False) -> list[str]:
        misses = [
            miss
            for name, comparison in comparisons.items()
            for miss in (
                comparison.misses(min_cosine, confident=confident)
                if name in self.outputs.judged
                else comparison.defects()
            )
        ]
        if self.min_agreement and (agreement_output := self.agreement_output(comparisons)):
            misses += agreement_output.disagreements(self.min_agreement, confident=confident)
        return misses

    def budget_used(self, comparisons: Comparisons, min_cosine: float) -> float:
        """Returns the share of the budget that is used; over 1 is a miss. One bad image does not show in it."""
        shares = [comparison.budget_used(min_cosine) for comparison in self.judged(comparisons)]
        if self.min_agreement and (agreement_output := self.agreement_output(comparisons)):
            shares.append(agreement_output.budget_used(0, self.min_agreement))
        return max(shares)

    def agreement_output(self, comparisons: Comparisons) -> Comparison | None:
        """Returns the comparison of the output on which agreement is measured."""
        spec = agreement_spec(self.specs.values())
        return comparisons[spec.name] if spec else None

    def errors(self, comparisons: Comparisons) -> NDArray[np.float64]:
        """1 - cosine for each image, of the judged output that is worst on average."""
        judged = self.judged(comparisons)
        judged = [comparison for comparison in judged if not comparison.few_classes] or judged
        return 1 - min(judged, key=lambda comparison: comparison.cosines.mean()).cosines


class RecordedRun:
    """A run that keeps its answers for the `wanted` images, so that they need not be run a second time."""

    def __init__(self, run: Run, wanted: Sequence[NDArray[Any]] | NDArray[Any]) -> None:
        self._run, self._wanted = run, wanted
        self._recorded: dict[int, Arrays] = {}

    def __call__(self, batch: NDArray[Any]) -> Arrays:
        answers = self._run(batch)
        for row, image in enumerate(batch):
            for index, wanted in enumerate(self._wanted):
                if index not in self._recorded and np.array_equal(image, wanted):
                    self._recorded[index] = {name: values[row : row + 1].copy() for name, values in answers.items()}
        return answers

    def answers(self) -> list[Arrays]:
        """Returns the outputs for each image, as a batch of one."""
        for index, wanted in enumerate(self._wanted):
            if index not in self._recorded:
                self(
                    np.stack(
                        [
                            each
                            for i, each in enumerate(self._wanted)
                            if i not in self._recorded and each.shape == wanted.shape
                        ]
                    )
                )
        return [self._recorded[index] for index in range(len(self._wanted))]


def in_torch(network: Network) -> Run:
    device = network.device
    network.to(device)  # a user's own layers are shared with other networks, whose tracing moves them to the CPU

    def run(batch: NDArray[Any]) -> Arrays:
        with torch.no_grad(), full_fp32():
            values = network(torch.from_numpy(batch).to(device))
        return {name: value.cpu().numpy() for name, value in zip(network.outputs.names, values, strict=True)}

    return run


def chunks(rows: Sequence[int], size: int) -> list[list[int]]:
    return [list(rows[start : start + size]) for start in range(0, len(rows), size)]


@contextmanager
def full_fp32(*, but_bf16_products: bool = False) -> Iterator[None]:
    """PyTorch may round FP32 to TF32 or BF16, and pick kernels by timing; a reference must do neither.

    Statistics need less, so a CPU with BF16 may multiply in it for them.
    """
    cuda, cudnn, cpu = cast(Any, (torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn))
    backends = cuda.matmul, cudnn.conv, cpu.conv, cpu.matmul
    before, benchmark = [backend.fp32_precision for backend in backends], cudnn.benchmark
    try:
        for backend in backends:
            backend.fp32_precision = "bf16" if but_bf16_products and backend is cpu.matmul else "ieee"
        cudnn.benchmark = False
        with nullcontext() if but_bf16_products else fast_products():
            yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision
        cudnn.benchmark = benchmark
