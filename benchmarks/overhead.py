"""What `Model.run` adds to ONNX Runtime's own call at batch 1. The target is under 50 microseconds.

    python -m benchmarks.overhead

The model is tiny, so that the difference stands out from the noise, but its 1,000 logits are as many as ViT-B/16's.
The input is small: the CPU backend does not copy it.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from time import perf_counter_ns

import vit_deploy
from tests.artefacts import random_pixels, write_artefact
from vit_deploy.runtime.backends import ort

TARGET_MICROSECONDS = 50
ROUNDS = 20_000


def microseconds(call: Callable[[], object]) -> float:
    start = perf_counter_ns()
    call()
    return (perf_counter_ns() - start) / 1000


def main() -> int:
    pixels = random_pixels(1)
    with tempfile.TemporaryDirectory() as folder:
        graph = write_artefact(folder, classes=1000)
        session = ort.session(graph, threads=1)
        with vit_deploy.load(graph, backend="cpu", threads=1) as model:
            pairs = [
                (microseconds(lambda: session.run(None, {"pixels": pixels})), microseconds(lambda: model.run(pixels)))
                for _ in range(ROUNDS)
            ]
    bare, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{model.device_name}, medians of {ROUNDS:,} interleaved calls")
    print(f"InferenceSession.run {bare:.1f} us, Model.run {ours:.1f} us: {ours - bare:.1f} us added")
    return int(ours - bare >= TARGET_MICROSECONDS)


if __name__ == "__main__":
    sys.exit(main())
