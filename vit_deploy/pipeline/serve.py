"""`serve`: load and check the model, answer until told to stop, and then finish what has begun."""

import os
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import msgspec

from vit_deploy import progress
from vit_deploy.errors import BadInput
from vit_deploy.pipeline.inspect import inspect_loaded
from vit_deploy.runtime.loading import artefact_at, is_graph, load
from vit_deploy.runtime.model import Model
from vit_deploy.serving.signals import noting_signals
from vit_deploy.system.cpus import available_cores, available_cpus
from vit_deploy.system.packages import require

if TYPE_CHECKING:
    from vit_deploy.serving.service import Loader

_KEY = "VIT_DEPLOY_API_KEY"
_FILE_FIELDS = ("path", "weights_file", "graph_file", "image_set", "worst_image")
_PROSE_FIELDS = ("warning", "not_opened", "not_checked", "command")  # they may name a path in mid-sentence
_NO_PATHS_IN = ("labels", "output_labels", "kernels", "self_check")
_LOCAL_PATH = re.compile(r"[/~.\\]|[A-Za-z]:[/\\]")  # how one starts; a Hugging Face id has a slash too


@dataclass(frozen=True, kw_only=True)
class Served:
    url: str
    requests: int


def serve(
    engine: Path,
    *,
    host: str,
    port: int,
    max_queue: int,
    decode: str,
    backend: str | None,
    device: Sequence[int],
    workers: int | None,
    no_api_key: bool,
) -> Served:
    """Serves until a signal says to stop, so it must run on the main thread. The workers take the devices in turn."""
    api_key = _api_key(no_api_key)
    loaders = _loaders(engine, device, workers or len(device), backend=backend, decode=decode)
    with noting_signals(second_stop=signal.SIG_DFL) as signals:
        for module in ("starlette", "uvicorn", "prometheus_client", "python_multipart"):
            require(module, "serve")
        from vit_deploy.serving.server import Settings, bind, resolve, serve_alone, url_of
        from vit_deploy.serving.supervisor import serve_with_workers

        address = resolve(host, port)
        if not (api_key or no_api_key or address.is_loopback):
            raise BadInput(
                f"Other machines can reach {host}, and the server has no API key.\n"
                f"Set {_KEY} to a key that clients must send, or let anyone in with `no_api_key=True`."
            )
        with bind(address) as bound:
            url, settings = url_of(bound), Settings(bound, max_queue, api_key)
            progress.inform(f"Loading and checking {engine}.")
            if len(loaders) > 1:
                requests = serve_with_workers(loaders, settings, signals)
            else:
                requests = serve_alone(loaders[0], settings, signals)
    return Served(url=url, requests=requests)


def _api_key(no_api_key: bool) -> str | None:
    key = os.environ.get(_KEY)
    if key is None:
        return None
    if not key.strip():
        raise BadInput(f"{_KEY} is set but empty. Give it a key, or unset it.")
    if no_api_key:
        raise BadInput(f"{_KEY} is set, and `no_api_key=True` says to ask for no key. Leave out one of them.")
    return key.strip()


def _loaders(engine: Path, devices: Sequence[int], workers: int, **options: Any) -> list["Loader"]:
    if workers < len(devices):
        raise BadInput(f"Each of the {len(devices)} devices needs a worker. Raise `workers`, or leave it out.")
    cpus = (
        available_cores() if is_graph(artefact_at(engine, options["backend"])) else available_cpus()
    )  # a plan's threads only decode
    threads = max(1, cpus // workers) if workers > 1 else None
    return [
        partial(_load, engine, device=devices[index % len(devices)], threads=threads, **options)
        for index in range(workers)
    ]


def _load(engine: Path, **options: Any) -> tuple[Model, dict[str, Any]]:
    from vit_deploy.serving.replies import routes_for  # it needs the serve extra

    model = load(engine, check=True, **options)
    try:
        if model.require_manifest().text:
            model.text.open()  # its self-check must pass too, before anyone is answered
        info = without_paths(msgspec.to_builtins(inspect_loaded(model), enc_hook=str))
    except BaseException:
        model.close()
        raise
    routes = routes_for(model.require_manifest())
    return model, info | {"backend": model.backend, "device": model.device_name, "routes": routes}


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
