"""A CPU backend that tests can hold shut, so that calls overlap whatever the timing."""

import threading
import time
from functools import partial

import numpy as np

import vit_deploy
from vit_deploy.errors import MachineLacks
from vit_deploy.runtime.backends.ort import CpuBackend

WHITE, BLACK = (np.full((1, 16, 16, 3), level, np.uint8) for level in (255, 0))


class Gate:
    """Notes each batch's size. A white image overflows the model, and a black one fails its whole batch."""

    def __init__(self, monkeypatch):
        self.open, self.sizes, self.threads, real = threading.Event(), [], [], CpuBackend.run

        def run(backend, batch):
            self.sizes.append(len(batch))
            self.threads.append(threading.current_thread())
            assert self.open.wait(60)
            if not batch.max(axis=(1, 2, 3)).all():
                raise MachineLacks(f"a fault in {__file__}")
            outputs = real(backend, batch)
            outputs["embedding"][batch.min(axis=(1, 2, 3)) == 255] = np.inf
            return outputs

        monkeypatch.setattr(CpuBackend, "run", run)
        monkeypatch.setattr(vit_deploy, "load", partial(vit_deploy.load, check=False))  # or its batch would count


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
