"""Programs that only the tests need. Like the servers, they are downloaded to the cache on first use, with no root."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from cdc import packages

FIREFOX = "157"
_FIREFOX_NEEDS = ("gtk3", "alsa-lib", "dbus", "font-ttf-dejavu-sans-mono")  # its package declares none of these


def firefox():
    """The browser, its driver, and the environment that they need."""
    home = packages.conda(f"firefox-{FIREFOX}-webdriver", f"firefox {FIREFOX}.*", "geckodriver", *_FIREFOX_NEEDS)
    environment = os.environ | {"LD_LIBRARY_PATH": str(home / "lib")}
    return home / "bin" / "FirefoxApp" / "firefox", home / "bin" / "geckodriver", environment


def promtool(*arguments, given=None):
    program = shutil.which("promtool") or packages.installed("promtool", _unpack_promtool) / "promtool"
    done = subprocess.run([program, *arguments], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _unpack_promtool(target):
    """From this machine's apt sources, since conda-forge's Prometheus lacks it. Lists of our own need no root."""
    if not shutil.which("apt-get"):
        raise LookupError("there is no apt to take it from. Put promtool, which comes with Prometheus, on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "lists", "partial").mkdir(parents=True)
        settings = Path(scratch, "apt.conf")
        settings.write_text(
            f'Dir::State::Lists "{scratch}/lists"; Dir::Cache "{scratch}"; Acquire::Languages "none";\n'
            "#clear APT::Update;\n"  # its hooks act on the system
        )

        def run(*command):
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
            if done.returncode:
                raise OSError(done.stderr)
            return done.stdout

        run("apt-get", "-c", settings, "update")
        alone = run("apt-cache", "-c", settings, "search", "--names-only", "^promtool$")  # from Debian 13 on
        run("apt-get", "-c", settings, "download", "promtool" if alone else "prometheus")
        run("dpkg", "--extract", next(Path(scratch).glob("*.deb")), ".")
        shutil.copy(Path(scratch, "usr", "bin", "promtool"), target)
