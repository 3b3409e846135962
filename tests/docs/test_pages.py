"""The manual's links, and what it says of the command line."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.docs import commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    return [link for child in inline if (link := child.attrs.get("href") or child.attrs.get("src"))]


def anchors(page):
    """Returns the headings as GitHub spells them in a link."""
    found = tokens(page)
    headings = (found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def target_of(page, link):
    file = link.partition("#")[0]
    return (page.parent / file).resolve() if file else page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for link in links(page):
        assert target_of(page, link).exists(), link
        assert "#" not in link or link.partition("#")[2] in anchors(target_of(page, link)), link


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target_of(PAGES[0], link) for link in links(PAGES[0])}


def test_the_command_reference_is_current():
    assert commands.PAGE.read_text(encoding="utf-8") == commands.page(), "Run: python -m tests.docs.commands"


def test_every_flag_in_a_command_of_the_manual_exists():
    sections = dict(re.findall(r"^## (\w+)\n(.*?)\n```\n", commands.page(), re.MULTILINE | re.DOTALL))
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    used = re.findall(r"(?:^|`)vit-deploy (\w+) ([^`\n]*)", text, re.MULTILINE)
    used = [(command, flag) for command, rest in used for flag in re.findall(r"--[a-z][\w-]*", rest)]
    assert len(used) > 50
    assert [(command, flag) for command, flag in used if not re.search(f"{flag}\\s", sections[command])] == []
