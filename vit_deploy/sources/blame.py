"""Running other people's code: quietly, and with errors that say whose line failed."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import torch

from vit_deploy.errors import BadInput, VitDeployError, naming_lack_of_memory


def name_of(module: object) -> str:
    """Returns what messages call a module: its class, unless it stands for a file."""
    return getattr(module, "file_name", type(module).__name__)


def some(names: Iterable[str], limit: int = 6) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


@contextmanager
def blaming(subject: object, action: str, cure: str = "") -> Iterator[None]:
    """Turns whatever a library or the user's code raises into an error that names the last line of it that ran."""
    try:
        with naming_lack_of_memory():
            yield
    except VitDeployError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        ours = str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), "<"
        frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if not frame.filename.startswith(ours)]
        place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}, {frames[-1].line}" if frames else ""
        name = subject if isinstance(subject, str) else name_of(subject)
        raise BadInput(f"{name} cannot {action}{place}: {summary(cause)}\n{cure}".strip()) from error


@contextmanager
def quietly() -> Iterator[None]:
    """Keeps the libraries' own warnings, reports and progress bars off the terminal, and their random numbers apart."""
    loggers = {
        logger: logger.level for logger in map(logging.getLogger, ("transformers", "timm", "open_clip", "torch"))
    }
    unseen = io.StringIO()
    with warnings.catch_warnings(), redirect_stdout(unseen), redirect_stderr(unseen), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        try:
            for logger in loggers:
                logger.setLevel(logging.CRITICAL)
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)
