"""Atomic writes that replace no file unless the caller allows it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def refuse_existing_files(paths: Iterable[Path]) -> None:
    """Raise FileExistsError if any path is a directory or a file that is not empty."""
    for path in paths:
        if path.exists() and (path.is_dir() or path.stat().st_size):
            raise FileExistsError(
                f"{path} exists. Choose another path, or allow replacing it with "
                "overwrite=True (--overwrite on the command line)."
            )


@contextmanager
def stage_file(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a temporary path, whose file becomes `path` only if the block succeeds.

    Raises:
        FileExistsError: If `path` exists before or after the block, and `overwrite` is False.
    """
    protected_paths = [] if overwrite else [path]
    refuse_existing_files(protected_paths)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".ppfusion-", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        refuse_existing_files(protected_paths)
        temporary_path.replace(path)
