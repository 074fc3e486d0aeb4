"""Gives the site the README as its home page, and the README's table as its navigation."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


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
