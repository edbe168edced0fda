import secrets
import sys
import textwrap

import pytest


@pytest.fixture
def module(tmp_path, monkeypatch):
    """`module(source)` writes one into the working directory, and returns its name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])

    def write(source, folder=tmp_path):
        name = f"rules_{secrets.token_hex(4)}"
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(textwrap.dedent(source).lstrip())
        return name

    return write
