"""`serve`: listen, load and check the model, answer until told to stop, and then finish what has begun."""

import ipaddress
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

import msgspec

from vit_deploy import progress
from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.pipeline.inspect import inspect
from vit_deploy.runtime.loading import load
from vit_deploy.system.files import StrPath
from vit_deploy.system.packages import require

_KEY = "VIT_DEPLOY_API_KEY"
_FILE_FIELDS = ("path", "weights_file", "graph_file", "image_set", "worst_image")
_PROSE_FIELDS = ("warning", "not_opened", "not_checked")  # they may name a path in mid-sentence
_NO_PATHS_IN = ("labels", "kernels", "self_check")
_LOCAL_PATH = re.compile(r"[/~.\\]|[A-Za-z]:[/\\]")  # how one starts; a Hugging Face id has a slash too


@dataclass(frozen=True, kw_only=True)
class Served:
    url: str
    requests: int


class _Stop(BaseException):
    pass


def serve(
    engine: StrPath, *, host: str, port: int, max_queue: int, decode: str, backend: str | None, device: int
) -> Served:
    """Call it on the main thread, which receives the signals."""
    for module in ("fastapi", "uvicorn", "prometheus_client", "python_multipart"):
        require(module, "serve")
    from vit_deploy.serving.listening import bind, listening
    from vit_deploy.serving.service import Service

    api_key = os.environ.get(_KEY)
    if api_key is not None and not (api_key := api_key.strip()):
        raise BadInput(f"{_KEY} is set but empty. Give it a key, or unset it to serve without one.")
    service = Service(max_queue)
    with bind(host, port) as bound:
        address, port = bound.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            progress.note(f"Whoever can reach {url} can use the model. Set {_KEY} to ask for a key.")
        # The model closes after the server has drained.
        with suppress(_Stop), _stopping_on_signals(), ExitStack() as models, listening(service, bound, api_key) as http:
            progress.inform(f"Listening on {url}, and loading the model.")
            info = without_paths(msgspec.to_builtins(inspect(engine), enc_hook=str))
            model = models.enter_context(load(engine, backend=backend, device=device, check=True, decode=decode))
            service.start(model, info)
            progress.inform(f"Ready at {url}, on {model.backend} ({model.device_name}).")
            while http.is_alive():
                time.sleep(0.2)
            raise MachineLacks("The HTTP server has stopped by itself.")
    return Served(url=url, requests=service.metrics.total)


def without_paths(value: Any, field: str = "") -> Any:
    if field in _NO_PATHS_IN:
        return value
    if isinstance(value, dict):
        return {name: without_paths(inner, name) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(inner, field) for inner in value]
    if not isinstance(value, str):
        return value
    if field in _PROSE_FIELDS:
        return None if "/" in value or "\\" in value else value
    return PureWindowsPath(value).name if field in _FILE_FIELDS or _LOCAL_PATH.match(value) else value


@contextmanager
def _stopping_on_signals() -> Iterator[None]:
    """The first signal drains the server, and a second ends the process."""
    numbers = signal.SIGTERM, signal.SIGINT

    def stop(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        raise _Stop

    earlier = [signal.signal(number, stop) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)
