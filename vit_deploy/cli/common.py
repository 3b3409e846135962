"""What every command shares: --json, --debug, the translation of errors, and recurring options."""

import functools
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import click

from vit_deploy.artefact.targets import TARGETS
from vit_deploy.cli.flags import prose_with_flags, with_flags
from vit_deploy.cli.output import echo, whole_stdout
from vit_deploy.errors import VitDeployError, naming_lack_of_memory
from vit_deploy.pipeline.arguments import Flag, as_flag, flags
from vit_deploy.summaries.text import NEVER_WRAPPED, Summary, Table, as_text

F = TypeVar("F", bound=Callable[..., Any])

BACKENDS = tuple(TARGETS)
PATH = click.Path(path_type=Path)


@dataclass(frozen=True)
class Reply:
    """A command's result: `data` is printed with --json, and `show` is called without it."""

    data: object
    show: Callable[[], None]
    failures: Sequence[str] = ()  # checks that did not pass
    failure_status: int = 1


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            self._check_repeats(ctx, args)
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if as_json:
                _print_json({"error": error.format_message(), "exit_status": error.exit_code})
            raise

    def _check_repeats(self, ctx: click.Context, args: list[str]) -> None:
        """click keeps an option's last value in silence. Scripts override that way, but two engines mean two models."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option in dict.fromkeys(given):
            if isinstance(option, click.Option) and not (option.multiple or option.is_flag) and given.count(option) > 1:
                if option.name == "engine":
                    raise click.UsageError("--engine is given more than once, and takes one value.", ctx)
                echo(f"{option.opts[0]} is given more than once, and the last value is used.", err=True)


def command(function: Callable[..., Reply]) -> click.Command:
    @click.command(cls=_Command)
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document on stdout.")
    @click.option("--debug", is_flag=True, help="Show a traceback with errors.")
    @functools.wraps(function)
    def run(as_json: bool, debug: bool, **options: Any) -> None:
        from vit_deploy.cli.terminal import showing_progress

        try:
            with showing_progress(), naming_lack_of_memory():
                reply = function(**options)
        except Exception as error:
            if debug or click.get_current_context().find_root().params.get("debug"):
                raise
            failure = _as_ours(error)
            if as_json:
                _print_json({"error": with_flags(str(failure)), "exit_status": failure.exit_status})
            echo(with_flags(f"Error: {failure}"), err=True)
            sys.exit(failure.exit_status)
        except KeyboardInterrupt:
            echo("Interrupted.", err=True)
            sys.exit(130)
        try:
            with whole_stdout():
                _print_json(reply.data) if as_json else reply.show()
        except VitDeployError as error:
            echo(f"Error: {error}", err=True)
            sys.exit(error.exit_status)
        if reply.failures:
            echo(with_flags("Failed: " + "; ".join(reply.failures)), err=True)
            sys.exit(reply.failure_status)

    run.params.sort(key=lambda option: option.name in ("as_json", "debug"))
    return run


def wants_json() -> bool:
    """Returns whether the running command will print its `data`."""
    return bool(click.get_current_context().params["as_json"])


def _as_ours(error: Exception) -> VitDeployError:
    if isinstance(error, VitDeployError):
        return error
    return VitDeployError(f"Unexpected {type(error).__name__}: {error}\nRun again with --debug for the traceback.")


def _print_json(data: object) -> None:
    import json

    import msgspec

    text = json.dumps(prose_with_flags(msgspec.to_builtins(data, enc_hook=str)))
    echo(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))  # JSON has no infinity


def show(summary: Summary) -> None:
    on_a_terminal = bool(sys.__stdout__ and sys.__stdout__.isatty())  # stdout itself is being collected
    echo(as_text(summary, shutil.get_terminal_size().columns if on_a_terminal else NEVER_WRAPPED, with_flags))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    show([Table(header, rows)])


def _options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda function: functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), function)


engine_option = click.option(
    "--engine", type=PATH, required=True, help="A .plan or an .onnx file, or a folder that holds one export."
)

decode_option = click.option(
    "--decode",
    type=click.Choice(("exact", "fast", "gpu")),
    default="exact",
    show_default=True,
    help="The source model's own pixels; nearly those, sooner; or JPEGs decoded on the GPU.",
)

backend_option = click.option("--backend", type=click.Choice(BACKENDS), help="Run on this backend or fail.")

run_options = _options(
    backend_option,
    click.option("--device", type=click.IntRange(min=0), default=0, help="Index of the GPU."),
)

reference_options = _options(
    click.option("--model", help="The original model, if it has moved or is module:name."),
    click.option("--weights", type=PATH, help="The original weights file, likewise."),
)


def declared_options(arguments: type, *names: str) -> Callable[[F], F]:
    """Adds a flag for each field of `arguments`, or for the named ones alone."""
    return _options(*(_option(arguments, name) for name in names or flags(arguments)))


def _option(arguments: type, name: str) -> Callable[[Any], Any]:
    flag, default = flags(arguments)[name], getattr(arguments, name, None)
    kinds: dict[object, click.ParamType] = {Path: PATH, int: click.IntRange(min=1)}
    settings: dict[str, Any] = {"default": default, "show_default": True} if default else {}
    if flag.type is bool:
        settings["is_flag"] = True
    else:
        settings["type"] = click.Choice(flag.choices) if flag.choices else kinds.get(flag.type, flag.type)
    if flag.repeatable:
        settings["callback"] = functools.partial(_combined, flag)
    return click.option(
        as_flag(name),
        required=not hasattr(arguments, name),
        multiple=flag.repeatable,
        metavar=flag.metavar,
        help=f"{flag.help}  [default: {flag.default}]" if flag.default and not default else flag.help,
        **settings,
    )


def _combined(flag: Flag, context: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> object:
    try:
        return flag.combine(values) if values else None
    except ValueError as error:
        raise click.BadParameter(str(error), context, option) from error
