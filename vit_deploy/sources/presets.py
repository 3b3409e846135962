"""Named models: the built-in presets and users' own preset files. Needs no PyTorch."""

import sys
from pathlib import Path
from typing import Any

import msgspec

from vit_deploy.errors import BadInput
from vit_deploy.system.files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class Preset(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str
    revision: str | None = None
    weights: str | None = None
    weights_key: str | None = None
    class_names: str | list[str] | None = None
    head_input: str | None = None
    size: int | tuple[int, int] | None = None
    config: dict[str, Any] = {}  # replaces settings of the source's model config
    preprocessor: dict[str, Any] = {}  # replaces settings of the source's preprocessing config
    # The rest is only shown by `models`.
    description: str = ""
    resolution: int | None = None
    parameters: int | None = None
    outputs: tuple[str, ...] = ()
    licence: str = ""

    @property
    def image_size(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def summary(self) -> dict[str, Any]:
        size = self.image_size or (self.resolution and (self.resolution, self.resolution))
        shown = ("description", "parameters", "outputs", "source", "licence")
        return {"size": size} | {key: getattr(self, key) for key in shown}


def built_in_presets() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    folder = package / "presets"
    if not folder.is_dir():  # a checkout keeps them beside the package
        folder = package.parent / "models"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def read_preset(path: Path) -> Preset:
    """Paths in the file are relative to it; they come back absolute."""
    try:
        preset = msgspec.convert(tomllib.loads(read_text(path)), Preset)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(
            f"The preset {path} is not valid TOML: {error}.\n"
            "Write one setting a line, as in source = 'owner/name'. Windows paths need single quotes."
        ) from error
    except msgspec.ValidationError as error:
        keys = ", ".join(Preset.__struct_fields__)
        raise BadInput(f"The preset {path} is wrong: {error}.\nIts keys are: {keys}.") from error

    def beside(name: str) -> Path:
        return (path.parent / Path(name).expanduser()).absolute()

    is_local = preset.source not in ("", *built_in_presets()) and beside(preset.source).is_dir()
    return msgspec.structs.replace(
        preset,
        source=str(beside(preset.source)) if is_local else preset.source,
        weights=str(beside(preset.weights)) if preset.weights else None,
        class_names=str(beside(preset.class_names)) if isinstance(preset.class_names, str) else preset.class_names,
    )
