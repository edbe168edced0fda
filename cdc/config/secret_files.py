"""Reads the file that a `${file:PATH}` names."""

import codecs
import stat
from pathlib import Path

from cdc.errors import ConfigError

MAX_BYTES = 64 << 10


def read_secret(path: Path) -> str:
    """Without the byte order mark and the last line breaks, which editors and `echo` add. Errors never quote it."""
    try:
        # A pipe could block for ever, and each process of `cdc run` reads the file again.
        if not stat.S_ISREG(path.stat().st_mode):
            raise ConfigError(f"{path} is not a regular file.", "Name a file that holds only the value.")
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        remedy = "Check that this user may read it. A relative path starts at the pipeline file's folder."
        raise ConfigError(f"cannot read {path}: {error.strerror}.", remedy) from None
    except ValueError:
        raise ConfigError("a file's path cannot hold this character.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES >> 10} KB.", "Name a file of only the value.")
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding).rstrip("\r\n")
    except UnicodeError:
        text = None
    if text is None or "\0" in text:  # C libraries would end the value at a NUL
        raise ConfigError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    if not text:
        raise ConfigError(f"{path} is empty.", "Write the value into it.")
    return text
