"""Optional packages: importing one, or saying how to install it."""

import json
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from vit_deploy.errors import MachineLacks
from vit_deploy.system import driver

if TYPE_CHECKING:
    from packaging.requirements import Requirement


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


def requirements_of(extra: str) -> list["Requirement"]:
    """Returns what an extra adds on this machine, as this package's own metadata lists it."""
    from importlib import metadata

    from packaging.requirements import Requirement

    found = []
    for requirement in map(Requirement, metadata.requires("vit-deploy") or ()):
        marker = requirement.marker
        if not marker or marker.evaluate({"extra": ""}) or not marker.evaluate({"extra": extra}):
            continue
        if requirement.name == "vit-deploy":
            found += [inner for name in sorted(requirement.extras) for inner in requirements_of(name)]
        else:
            found.append(requirement)
    return found


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        raise MachineLacks(f"Cannot import {module} ({error}).\nInstall it with: {install_command(extra)}") from error
