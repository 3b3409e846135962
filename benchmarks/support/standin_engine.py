"""An engine that stands for a GPU: a batch takes 2 ms whatever its size, and next to no CPU. It needs only NumPy."""

import time
from pathlib import Path
from unittest import mock

import numpy as np

SECONDS = 0.002
SIZE, CLASSES, MAX_BATCH = 224, 1000, 32

_random = np.random.default_rng(0)
_FIRST, _SECOND = (_random.normal(size=shape).astype(np.float32) for shape in ((7 * 7 * 3, 24), (24, CLASSES)))


def answers(pixels: np.ndarray) -> dict[str, np.ndarray]:
    """They depend on the image, so that a mix-up shows."""
    embedding = np.tanh((pixels[:, 16::32, 16::32].reshape(len(pixels), -1) - np.float32(128)) @ _FIRST / 1000)
    return {"logits": embedding @ _SECOND, "embedding": embedding}


def run(pixels: np.ndarray) -> dict[str, np.ndarray]:
    end = time.perf_counter() + SECONDS
    outputs = answers(pixels)
    time.sleep(max(0, end - time.perf_counter()))
    return outputs


def installed():
    """Returns a patch that puts it in place of ONNX Runtime's call, under the whole of our runtime."""
    return mock.patch("vit_deploy.runtime.backends.ort.CpuBackend.run", lambda backend, pixels: run(pixels))


def write(folder: str) -> Path:
    from tests.artefacts import write_artefact

    with installed():
        return write_artefact(folder, size=(SIZE, SIZE), classes=CLASSES, max_batch=MAX_BATCH, opt_batch=8)
