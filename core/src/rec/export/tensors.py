"""Writing a file of tensors."""

import os
import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file. A full disk raises an `OSError`, as it does for other files."""
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        # The library gives the system's error only as text.
        if found := re.search(r"os error (\d+)|Os \{ code: (\d+)", str(error)):
            code = int(found[1] or found[2])
            raise OSError(code, os.strerror(code)) from None
        raise
