"""The command line. Each command parses, calls one library function and prints."""

import os
from importlib import import_module

import click

from vit_deploy import __version__

_COMMANDS = ("export", "build", "verify", "bench", "predict", "serve", "tune", "triton", "inspect", "models", "doctor")


class _Commands(click.Group):
    """Finds each command in the module of its name. Those modules import the library only when they run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_module(f"vit_deploy.cli.{cmd_name}"), cmd_name) if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="vit-deploy")
@click.option("--debug", is_flag=True, help="Show a traceback with errors.")
def main(debug: bool) -> None:
    """From a Vision Transformer checkpoint to a verified TensorRT engine."""
    # PyTorch reads it on import. Its large tensors then take far fewer page faults, which saves a tenth of an export.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
