"""A model's files, in a local folder or on the Hugging Face Hub. Only those that are asked for are downloaded."""

import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, Protocol

from vit_deploy import progress
from vit_deploy.errors import BadInput, MachineLacks, VitDeployError
from vit_deploy.system.files import read_text
from vit_deploy.system.packages import require

Config = dict[str, Any]


class NotFound(BadInput):
    """There is no such model, or the Hub keeps it from this user."""


class Repository(Protocol):
    name: str  # a Hub id or an absolute folder
    revision: str | None

    def find(self, *names: str) -> Path | None:
        """One of the named files, the earlier ones preferred."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.name = str(path.resolve())
        self.revision: str | None = None

    def find(self, *names: str) -> Path | None:
        return next((self.path / name for name in names if (self.path / name).is_file()), None)


class Hub:
    """The first file found pins the commit, so that all files come from the same one."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        self._hub = require("huggingface_hub", "export")
        self._pinned = False

    def find(self, *names: str) -> Path | None:
        path = self._cached(names) if self._pinned else None
        try:
            path = path or next(filter(None, map(self._download, names)), None)
        except MachineLacks:
            if (path := self._cached(names)) is None:
                raise
        if path:
            self.revision, self._pinned = path.parent.name, True  # the cache keeps files in snapshots/COMMIT
        return path

    def _cached(self, names: tuple[str, ...]) -> Path | None:
        found = (self._hub.try_to_load_from_cache(self.name, name, revision=self.revision) for name in names)
        return next((Path(path) for path in found if isinstance(path, str)), None)

    def _download(self, name: str) -> Path | None:
        if self._pinned and self._hub.try_to_load_from_cache(self.name, name, revision=self.revision) is not None:
            return None  # the cache remembers that this commit lacks the file
        try:
            with progress.task(f"Fetching {self.name}/{name}"), _quiet_hub():
                self._raise_if_rate_limited(name)
                return Path(self._hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # the HTTP library, and so the errors' classes, vary with the client's version
            if failure := self._explain(error, name):
                raise failure from error
            return None

    def _raise_if_rate_limited(self, name: str) -> None:
        """Asks once. The download itself would sit out five of the Hub's waits, of up to five minutes each."""
        if self._cached((name,)) is None:
            try:
                self._hub.get_hf_file_metadata(self._hub.hf_hub_url(self.name, name, revision=self.revision))
            except Exception as error:  # the download meets any other trouble again
                if _status(error) == HTTPStatus.TOO_MANY_REQUESTS:
                    raise

    def _explain(self, error: Exception, name: str) -> VitDeployError | None:
        """None when the model exists and only this file does not."""
        from huggingface_hub import errors

        status = _status(error)
        if isinstance(error, errors.HFValidationError):
            return NotFound(f"{self.name} is neither a folder nor a valid Hugging Face id.")
        if isinstance(error, errors.RevisionNotFoundError):
            return NotFound(f"{self.name} has no revision {self.revision} on the Hugging Face Hub.")
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
            return NotFound(
                f"{self.name} is not a folder, and the Hugging Face Hub does not serve it (HTTP {status}).\n"
                "Check the spelling. For a private or gated model, accept its terms and run `hf auth login`."
            )
        if status == 404:
            return None
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return MachineLacks(
                f"The Hugging Face Hub is limiting this machine's requests (HTTP 429), and did not send {self.name}.\n"
                "Try again in five minutes, raise the limit with `hf auth login`, or pass a folder that has the model."
            )
        if isinstance(error, OSError) and error.errno and error.filename:
            return MachineLacks(f"Cannot store {self.name}: {error}.\nSet HF_HOME to a writable folder with room.")
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        return MachineLacks(
            f"Cannot download {name} of {self.name}: {reason}\n"
            "Check the network and HF_HUB_OFFLINE, or download the model elsewhere and pass its folder."
        )


def _status(error: Exception) -> int | None:
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


class _WaitNotes(logging.Handler):
    """A limit that is reached in mid-download is waited out, and the client says so only in its log."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage().startswith("Rate limited"):
            progress.note(f"Hugging Face Hub: {record.getMessage()}")


@contextmanager
def _quiet_hub() -> Iterator[None]:
    from huggingface_hub import utils

    logger = logging.getLogger("huggingface_hub")
    before, had_bars = (logger.level, logger.handlers, logger.propagate), not utils.are_progress_bars_disabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logger.setLevel(logging.WARNING)
        logger.handlers, logger.propagate = [_WaitNotes()], False
        utils.disable_progress_bars()
        try:
            yield
        finally:
            level, logger.handlers, logger.propagate = before
            logger.setLevel(level)
            if had_bars:
                utils.enable_progress_bars()


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def read_config(path: Path) -> Config:
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise BadInput(f"{path} must hold a JSON object.")
    return config
