"""TensorRT and TensorRT-RTX, which share an API but not their plans."""

import re
import threading
from collections import deque
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

from vit_deploy.artefact.targets import RTX, TARGETS, TENSORRT, Target
from vit_deploy.errors import MachineLacks, VitDeployError
from vit_deploy.system.packages import install_command, require

T = TypeVar("T")
_OLDEST_TENSORRT = (10, 3)

_first_use = threading.Lock()


class Library:
    """One imported library with its logger. TensorRT answers None or False, and tells only the logger why."""

    def __init__(self, target: Target, module: ModuleType) -> None:
        self.target, self.name, self.title = target, target.name, target.title
        self.is_rtx = target.builder == RTX.builder  # their APIs differ in a few calls
        self.trt: Any = module
        self.version: str = module.__version__
        self._errors: deque[str] = deque(maxlen=12)
        self._thread = threading.local()
        self.logger = _logger(module, self._errors, self._thread)

    def take_kernel_listing(self) -> str:
        """What TensorRT-RTX logged of the kernels that this thread last built."""
        return vars(self._thread).pop("listing", "")

    def errors_logged(self) -> int:
        """How many errors this thread's calls have logged. Other threads may be building, which logs harmless ones."""
        return getattr(self._thread, "errors", 0)

    def take_errors(self) -> list[str]:
        errors = []
        with suppress(IndexError):
            while True:
                errors.append(self._errors.popleft())
        return list(dict.fromkeys(errors))

    def checked(self, result: T | None, action: str, kind: type[VitDeployError] = MachineLacks) -> T:
        if result is None or result is False:
            raise self.failure(action, kind)
        return result

    def failure(self, action: str, kind: type[VitDeployError] = MachineLacks, cure: str = "") -> VitDeployError:
        errors = self.take_errors()
        if any(re.search(r"out ?of ?memory", error, re.IGNORECASE) for error in errors):
            kind, cure = MachineLacks, "Free some GPU memory, or build with a smaller `max_batch`."
        return kind("\n".join([f"{self.title} {self.version} could not {action}.", *errors, cure]).strip())


def is_installed(target: Target) -> bool:
    return find_spec(str(target.builder)) is not None


def cuda_builds(target: Target) -> dict[str, int]:
    """The library's installed packages that are built for one CUDA version, with that version."""
    pattern = rf"{str(target.builder).replace('_', '-')}-cu(\d+)(-libs|-bindings)?"
    return {package: int(match[1]) for package in packages() if (match := re.fullmatch(pattern, package))}


@cache
def packages() -> dict[str, str]:
    """Installed versions, by canonical name."""
    described = (package.metadata for package in metadata.distributions())
    return {canonical(fields["Name"]): fields["Version"] for fields in described if fields and "Name" in fields}


def canonical(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def load_library(target: Target) -> Library:
    module = require(str(target.builder), target.name)
    if target is TENSORRT and version_numbers(module.__version__) < _OLDEST_TENSORRT:
        raise MachineLacks(
            f"TensorRT {module.__version__} is too old: 10.3 or later is needed.\n"
            f"Upgrade it with: {install_command('tensorrt')}"
        )
    with _first_use:
        return _library(target.name, module)


def version_numbers(version: str) -> tuple[int, ...]:
    """Major, minor and patch: what decides whether a plan loads. Packagers append to them in several ways."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


@cache
def _library(name: str, module: ModuleType) -> Library:
    return Library(TARGETS[name], module)  # once: TensorRT keeps the first logger that it is given


def _logger(trt: Any, errors: deque[str], thread: threading.local) -> Any:
    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(message.strip())
                thread.errors = getattr(thread, "errors", 0) + 1
            elif message.startswith("Layers:"):
                thread.listing = message

    return Logger()
