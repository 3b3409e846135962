"""One timed run, for `bench`."""

from typing import Any

from numpy.typing import NDArray

from vit_deploy.errors import BadInput
from vit_deploy.runtime.backend import Timing
from vit_deploy.runtime.model import Model

__all__ = ["Timing", "timed_run"]


def timed_run(model: Model, batch: NDArray[Any]) -> Timing:
    """Really run `batch`, in one piece, and wait for the answer."""
    with model.scheduler.guard as backend:
        batch = backend.checked_batch(batch)
        if not 1 <= len(batch) <= model.max_batch:
            raise BadInput(f"Cannot time a batch of {len(batch)}: this model runs 1 to {model.max_batch} at once.")
        return backend.time(batch)
