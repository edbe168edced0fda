"""`cdc demo`, from the last commit, installed outside the checkout. `make test-installs` runs these, as root."""

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from cdc import packages

ROOT = Path(__file__).parents[2]
OLDEST, NEWEST = "3.11", "3.15"

# Half of the sixteen, in which any three choices still meet in every way.
CHOICES = [("wheel", "git"), ("compiler", "no-compiler"), ("root", "nobody"), (OLDEST, NEWEST)]
CASES = [
    [options[pick] for options, pick in zip(CHOICES, picks, strict=True)]
    for picks in itertools.product((0, 1), repeat=len(CHOICES))
    if sum(picks) % 2 == 0
]


@pytest.fixture(scope="module")
def homes():
    """The ordinary user starts with no cache of servers, and downloads its own."""
    assert os.geteuid() == 0, "Run this as root: it installs as root and as an ordinary user."
    with tempfile.TemporaryDirectory(prefix="headrace-installs-") as folder:
        Path(folder).chmod(0o755)
        for user in CHOICES[2]:
            Path(folder, user).mkdir(0o700)
            shutil.chown(Path(folder, user), user)
        yield Path(folder)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("source", "compiler", "user", "version"), CASES)
def test_demo_runs(homes, source, compiler, user, version):
    account, folder = pwd.getpwnam(user), Path(tempfile.mkdtemp(dir=homes / user))
    clone, tools, programs = folder / "clone", folder / "tools", folder / "venv/bin"
    subprocess.run(["git", "clone", "--quiet", "--no-hardlinks", ROOT, clone], check=True)
    subprocess.run(["chown", "-R", user, folder], check=True)
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CDC_", "XDG_", "PYTHON"))}
    environment |= {"HOME": str(homes / user), "PATH": os.defpath if compiler == "compiler" else str(tools)}

    def run(*command):
        identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, **identity)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(packages.conda(f"python-{version}", f"python {version}.*") / "bin/python", "-m", "venv", programs.parent)
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", clone)
        [wheel] = folder.glob("headrace-*.whl")
        run(programs / "pip", "install", f"{wheel}[local]")
    else:
        run(programs / "pip", "install", f"headrace[local] @ git+file://localhost{clone}")  # an old pip wants a host
    shutil.rmtree(clone)

    decoder = run(programs / "python", "-c", "from cdc_postgres import compiled; print(compiled.describe())")
    assert ("compiled decoder is in use" if compiler == "compiler" else "no C compiler") in decoder
    assert run(programs / "cdc", "demo").count("Right: all three hold 130.") == 2
