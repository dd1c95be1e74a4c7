"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from support.guides import ROOT

FOLDERS = ("csrc", "docs", "examples", "src", "tests", "tools")
PAGES = sorted([*ROOT.glob("*.md"), *(p for name in FOLDERS for p in (ROOT / name).rglob("*.md"))])


def prose(page):
    """The page without its fenced blocks."""
    return re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"))


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return re.findall(r"\]\(([^)\s]+)[^)]*\)", text) + re.findall(r"(?m)^\[[^]]+\]: +(\S+)", text)


def anchors(page):
    """The headings' anchors, as GitHub makes them."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", prose(page)):
        title = re.sub(r"\]\([^)]*\)", "", heading)
        name = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def broken_links(page):
    for link in links(page):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_headings = target.suffix == ".md" and url.fragment
        if not target.exists() or (has_headings and url.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# POST `/v1/a`\n## Twice\n## Twice\n```sh\n# comment [x](code.md)\n```\n`[x](code.md)`\n"
        "[x](#post-v1a) [`x`](a.md#twice-1) [x](https://example.com/b.md)\n"
        "[x](b.md) ![x](b.png) [x](#comment) [x](a.md#twice-2)\n"
    )
    assert list(broken_links(page)) == ["b.md", "b.png", "#comment", "a.md#twice-2"]
