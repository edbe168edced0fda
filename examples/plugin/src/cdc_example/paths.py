"""A setting that names a file."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ValidationInfo


def _beside_the_pipeline_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    return folder / path


FilePath = Annotated[Path, AfterValidator(_beside_the_pipeline_file)]
