"""Optional packages: importing one, or saying how to install it."""

import json
from importlib import import_module
from types import ModuleType

from vit_deploy.errors import MachineLacks
from vit_deploy.system import driver


def install_command(*extras: str) -> str:
    """The pip command that adds extras in the builds that suit the driver, from where this copy came."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("vit-deploy").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    requirement = f"vit-deploy[{','.join(driver.extra_for(extra, driver.driver_cuda()) for extra in extras)}]"
    if "url" in origin:
        requirement += f" @ {'git+' if 'vcs_info' in origin else ''}{origin['url']}"
    return f'pip install "{requirement}"'


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise MachineLacks(f"Cannot import {module} ({error}).\nInstall it with: {install_command(extra)}") from error
