"""From what a user names, which may be a folder or a link, to an artefact's own file."""

from collections.abc import Callable
from pathlib import Path

from vit_deploy.artefact.manifest import manifest_path
from vit_deploy.errors import BadInput


def locate(named: Path, prefers_plan: Callable[[], bool]) -> Path:
    """A graph and its plan are one export. `prefers_plan` is asked only if a folder holds both."""
    if not named.is_dir():
        return _behind_link(named)
    found = [path for suffix in ("*.onnx", "*.plan") for path in sorted(named.glob(suffix)) if path.name[0] != "."]
    # Links such as current.onnx are only other names for an export that is beside them.
    own = [path for path in found if manifest_path(path).is_file()] or [path for path in found if path.is_symlink()]
    names = sorted({path.stem for path in own})
    if len(names) != 1:
        if names:
            raise BadInput(f"{named} holds several exports: {', '.join(names)}.\nName one, such as {own[0]}.")
        raise BadInput(f"{named} holds no export: there is no .onnx or .plan file with a manifest beside it.")
    return _behind_link(own[-1] if len(own) > 1 and prefers_plan() else own[0])


def _behind_link(path: Path) -> Path:
    """A cache may link each file to a blob of its own, and the manifest then lies beside the link."""
    if path.is_symlink() and path.exists() and manifest_path(target := path.resolve()).is_file():
        return target
    return path
