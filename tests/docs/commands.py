"""Writes docs/commands.md from the commands' own help: `python -m tests.docs.commands`."""

from pathlib import Path

import click

from vit_deploy.cli import main

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
INTRODUCTION = """\
# Commands and options

This page is generated from `--help`.

With `--json`, a command prints one document on stdout: its result, or `error` and
[`exit_status`](python.md#errors). Progress and notes go to stderr. An interrupted command exits with status 130.
"""


def page():
    top = click.Context(main, info_name="vit-deploy", terminal_width=120, **main.context_settings)
    sections = [INTRODUCTION, f"```text\n{top.get_help()}\n```\n"]
    for name in main.list_commands(top):
        context = click.Context(main.get_command(top, name), parent=top, info_name=name)
        sections.append(f"## {name}\n\n```text\n{context.get_help()}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
