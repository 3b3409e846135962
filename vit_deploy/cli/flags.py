"""The library names an option as Python spells it, in backticks. The command line spells it as a flag."""

import re
from functools import cache
from typing import Any

import click

_OPTION = re.compile(r"""`([a-z0-9_]+)(?:=True|=['"]([^`]*)['"]|=(-?[0-9]+))?`""")
_PROSE = ("notes", "failures", "detail", "not_opened", "not_checked", "parity_not_measured", "speedup_not_measured")


def with_flags(text: str) -> str:
    def spelt(match: re.Match[str]) -> str:
        flag = f"--{match[1].replace('_', '-')}"
        return f"{flag} {match[2] or match[3] or ''}".rstrip() if flag in _flags() else match[0]

    return _OPTION.sub(spelt, text)


def prose_with_flags(data: Any, *, is_prose: bool = False) -> Any:
    """For a JSON document, whose other fields may hold users' text."""
    if isinstance(data, dict):
        return {key: prose_with_flags(value, is_prose=key in _PROSE) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [prose_with_flags(value, is_prose=is_prose) for value in data]
    return with_flags(data) if is_prose and isinstance(data, str) else data


@cache
def _flags() -> set[str]:
    from vit_deploy.cli import main

    context = click.Context(main)
    commands = (main.get_command(context, name) for name in main.list_commands(context))
    return {flag for command in commands if command for option in command.params for flag in option.opts}
