from pathlib import Path
from typing import Any

import click

from vit_deploy.cli.common import PATH, Reply, command, print_table


@command
@click.argument("preset_files", nargs=-1, type=PATH)
def models(preset_files: tuple[Path, ...]) -> Reply:
    """List the built-in presets, and any of your own PRESET_FILES."""
    from vit_deploy.sources.presets import built_in_presets, read_preset

    files = built_in_presets() | {str(path): path for path in preset_files}
    listed = [{"name": name, **read_preset(path).summary()} for name, path in files.items()]
    header = ("Preset", "Model", "Parameters", "Input", "Outputs", "Source", "Licence")
    return Reply({"models": listed}, lambda: print_table(header, map(_row, listed)))


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    parameters = f"{model['parameters'] / 1e6:,.0f} M" if model["parameters"] else ""
    size, outputs = "x".join(map(str, model["size"] or ())), ", ".join(model["outputs"])
    return model["name"], model["description"], parameters, size, outputs, model["source"], model["licence"]
