"""The errors that the library raises. Each names its cause and, where there is one, its cure."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class VitDeployError(Exception):
    """Base of every error that vit-deploy raises."""

    exit_status = 2


class CheckFailed(VitDeployError):
    """An artefact missed its accuracy budget, its self-check or its speed baseline."""

    exit_status = 1


class BadInput(VitDeployError):
    """An argument or a file is wrong, or an artefact is damaged."""

    exit_status = 2


class BadInputImage(BadInput):
    """One image cannot be read. Nothing else is wrong, so the others can go on."""


class BadInputText(BadInput):
    """A text or a label cannot be embedded. Nothing is wrong with the model."""


class MachineLacks(VitDeployError):
    """The machine lacks a GPU, a package, the network, memory or a writable disk."""

    exit_status = 3


_MACHINE_ERRNOS = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO}


@contextmanager
def writing(destination: object) -> Iterator[None]:
    """Turn the operating system's refusal to write into an error that names the destination."""
    try:
        yield
    except OSError as error:
        kind = MachineLacks if error.errno in _MACHINE_ERRNOS else BadInput
        raise kind(f"Cannot write {destination}: {error.strerror or error}.\nChoose another place.") from error


@contextmanager
def naming_lack_of_memory() -> Iterator[None]:
    """PyTorch reports it as a RuntimeError, on the CPU and on a GPU."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        raise MachineLacks(
            f"There is too little memory. {str(error).partition('. ')[0]}\n"
            "Free some, or lower `max_batch` or `size`. An empty CUDA_VISIBLE_DEVICES keeps PyTorch off the GPU."
        ) from error
