"""All that the manual names exists: pages, headings, files, commands, options and make targets."""

import re

import pytest
from typer.main import get_command

from cdc.cli import app
from tests.manual.pages import INDEX, MANUAL, PAGES, ROOT, blocks, page

each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))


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
    commands = [each for text in code(path) for each in re.findall(r"(?:^|&& |; )cdc ([^&;>|]+)", text)]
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


def test_index_lists_every_page():
    assert [path.name for path in MANUAL if f"({path.relative_to(INDEX.parent)})" not in INDEX.read_text()] == []


def test_commands_page_has_a_section_for_every_command():
    assert set(get_command(app).commands) <= anchors(ROOT / "docs/reference/commands.md")


def test_commands_page_names_every_option():
    def options(command):
        own = [each.opts for each in command.params if each.param_type_name == "option" and not each.hidden]
        return own + [names for each in getattr(command, "commands", {}).values() for names in options(each)]

    named = set(re.findall(r"--?[a-z][a-z-]*", page("commands")))
    assert [names for names in options(get_command(app)) if named.isdisjoint(names)] == []
