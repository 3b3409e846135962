"""What TensorRT calls while it builds. The classes derive from its own, so they are made once it is loaded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vit_deploy import progress


@contextmanager
def plan_writer(trt: Any, path: Path) -> Iterator[Any]:
    """Takes a plan piece by piece, which saves a whole copy of the weights in memory."""
    failures: list[OSError] = []

    class Writer(trt.IStreamWriter):
        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:  # it cannot pass through TensorRT
                failures.append(error)
                return -1

    with path.open("wb") as file:
        yield Writer()
    if failures:
        raise failures[0]


def progress_monitor(trt: Any, advance: progress.Advance, cancelled: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):
        """Turns nested phases, reported from several threads, into one percentage that only grows."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._lock = threading.Lock()
            self._phases: dict[str, list[int]] = {}  # steps done and steps in all, outermost phase first
            self._shown = 0

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            with self._lock:
                self._phases[phase_name] = [0, max(num_steps, 1)]

        def step_complete(self, phase_name: str, step: int) -> bool:
            with self._lock:
                if phase_name in self._phases:
                    self._phases[phase_name][0] = step + 1
                share = 0.0
                for done, steps in reversed(self._phases.values()):
                    share = min((done + share) / steps, 1)
                if (percent := int(100 * share)) > self._shown:
                    advance(percent - self._shown)
                    self._shown = percent
            return not cancelled.is_set()

        def phase_finish(self, phase_name: str) -> None:
            with self._lock:
                self._phases.pop(phase_name, None)

    return Monitor()
