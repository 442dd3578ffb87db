"""Writing a file so that it appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def whole_or_not(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Gives a draft to write, which then takes the file's place. Its folder is made if need be."""
    path = Path(path).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
            yield (draft := Path(scratch, "draft"))
            # Creating the file claims the name in one step, even against another process.
            if not overwrite:
                path.touch(exist_ok=False)
            draft.replace(path)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.exists():
            raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.") from None
        cause = (
            "a file stands where its folder should"
            if isinstance(error, FileExistsError)
            else error.strerror
        )
        raise type(error)(f"Cannot write {path}: {cause or error}.") from error
