"""Starting a private Ray on loopback, or joining the user's cluster."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from vit_deploy.errors import BadInput, MachineLacks
from vit_deploy.system.cpus import available_cpus
from vit_deploy.system.packages import require

_NO_REPORTING = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DATA_USAGE_DISABLED": "1", "ORT_DISABLE_TELEMETRY": "1"}

LOOPBACK_ONLY = {
    **_NO_REPORTING,
    # Despite its name this holds on Linux too. Without it Ray learns its address by routing to a public DNS server,
    # even when told 127.0.0.1, and every process listens on all interfaces.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # workers use this interpreter, and install nothing
    "grpc_proxy": "",  # gRPC would otherwise send even loopback calls to the user's proxy
}


@contextmanager
def connected(where: str, *, gpus: bool) -> Iterator[ModuleType]:
    """Yields the `ray` module, connected. `where` is "local" or a cluster's address."""
    # Ray's core logs a false alarm about Ray Data's own actors on every run. Real failures come as exceptions.
    settings = {"RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"), **_NO_REPORTING}
    if where == "local":  # loopback is open to every user of the machine, so the cluster gets a password of its own
        token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
        settings |= LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    elif where != "auto":
        _check_reachable(where)
    with mock.patch.dict(os.environ, settings):
        ray = require("ray", "ray")
        require("ray.data", "ray")
        if where == "local":
            # A TPU that Ray finds by itself is looked up in Google's metadata service.
            offered = {"num_cpus": available_cpus(), "num_gpus": None if gpus else 0, "resources": {"TPU": 0}}
            with _kept_to_this_machine(ray):
                _init(ray, where, include_dashboard=False, **offered)
        else:
            _init(ray, where)
        try:
            yield ray
        finally:
            ray.shutdown()


def _kept_to_this_machine(ray: ModuleType) -> AbstractContextManager[object]:
    """Leaves out Ray's API server while Ray starts. This is the only use of Ray's private parts.

    With the dashboard and usage statistics off, Ray still starts that server, which asks the metadata services of AWS,
    Azure and Google which cloud this is. No option stops it, and Ray Data does not need it.
    """
    if getattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True):
        reason = "it was imported earlier, or ignores the setting that keeps it on loopback"
    elif not hasattr(ray._private.node.Node, "start_api_server"):
        reason = "its API server cannot be left out"
    else:
        return mock.patch.object(ray._private.node.Node, "start_api_server")
    raise MachineLacks(
        f"Cannot keep Ray {ray.__version__} to this machine: {reason}.\n"
        'Install a version that is known to work (pip install "ray[data]==2.61.*"), '
        "or start Ray yourself and pass its address."
    )


def _init(ray: ModuleType, address: str, **options: Any) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        ray.shutdown()
        action = "start Ray" if address == "local" else f"join the Ray cluster at {address}"
        raise MachineLacks(f"Cannot {action}: {error}") from error


def _check_reachable(address: str) -> None:
    """Ray itself retries a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if "://" in address or not host or not port:
        raise BadInput(
            f"`ray` takes local, auto or the head node's HOST:PORT, not {address!r}.\n"
            "Ray Data does not work through Ray Client (ray://), so run the command on a machine of the cluster."
        )
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise MachineLacks(
            f"No Ray cluster answers at {address}: {error.strerror or error}.\nCheck the address, or use `ray='local'`."
        ) from error
