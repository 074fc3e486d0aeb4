"""Hooks for the site. The README is its home page, and the README's table is its navigation."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


class FencedExamples(griffe.Extension):
    """Marks the doctests in docstrings as code, which Markdown would take for quotations."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = re.sub(
                r"^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value, flags=re.M
            )
            obj.docstring.value = fenced


def page(name):
    """A file of the repository's root, with its links as the site needs them."""
    return (ROOT / name).read_text("utf-8").replace("](docs/", "](")


def on_config(config):
    rows = re.findall(r"^\| (.+?) \| (\[.*) \|$", page("README.md"), re.MULTILINE)
    config.nav = [{"Home": "index.md"}] + [
        {job: [{title: path} for title, path in re.findall(r"\[(.+?)\]\((.+?)\)", links)]}
        for job, links in rows
    ]


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=page("README.md")))
    files.append(File.generated(config, "CHANGELOG.md", content=page("CHANGELOG.md")))
