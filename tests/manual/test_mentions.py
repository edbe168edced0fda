"""All that the manual names exists: pages, headings, files, commands, options and make targets."""

import re

import pytest
from typer.main import get_command

from cdc.cli import app
from tests.manual.pages import PAGES, ROOT, blocks

each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)


def prose(path):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", path.read_text())


def code(path):
    """Each span in backticks, and each line for a shell."""
    lines = "".join(blocks(path.read_text(), "sh")).splitlines()
    return re.findall(r"`([^`]+)`", prose(path)) + [line.partition(" # ")[0] for line in lines]


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def is_command(words):
    command = get_command(app)
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        if (command := command.commands.get(words.pop(0))) is None:
            return False
    options = {"--help", *(name for each in command.params for name in (*each.opts, *each.secondary_opts))}
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(words))) <= options


@each_page
def test_links_lead_to_files_and_headings(path):
    broken = []
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []


@each_page
def test_commands_and_their_options_exist(path):
    commands = [each for text in code(path) for each in re.findall(r"(?:^|&& |; )cdc ([^&;>]+)", text)]
    assert [command for command in commands if not is_command(command.split())] == []


@pytest.mark.parametrize("command", ["verfy", "verify --fix", "dlq drop", "dev up [--delete]"])
def test_wrong_command_would_be_noticed(command):
    assert not is_command(command.split())


@each_page
def test_make_targets_and_source_files_exist(path):
    targets = re.search(r"(?m)^\.PHONY: (.*)", (ROOT / "Makefile").read_text())[1].split()
    named = [each for text in code(path) for each in re.findall(r"^make ([a-z-]+)", text)]
    assert [target for target in named if target not in targets] == []
    folders = "cdc|connectors|sinks|tests|chaos|config|benchmarks|examples|docs"
    files = [text for text in code(path) if re.fullmatch(rf"({folders})/[\w./-]*", text)]
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_readme_lists_every_page_and_the_commands_page_every_command():
    readme, commands = (ROOT / "README.md").read_text(), (ROOT / "docs/reference/commands.md").read_text()
    assert [path.name for path in PAGES[2:] if f"({path.relative_to(ROOT)})" not in readme] == []
    assert [name for name in get_command(app).commands if f"| [`{name}" not in commands] == []
