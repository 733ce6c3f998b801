"""The output directory: checked before a fit, and changed only when every result is ready."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ppfusion.atomic_files import refuse_existing_files

FIT_NAME, REPORT_NAME = "fit.nc", "report.html"
COMPARISON_NAMES = "comparison.nc", "comparison.csv"
# It lists the digests of the last run's results, so that the next can tell them from other files.
MANIFEST_NAME = ".ppfusion-results.json"


def _compute_digest(path: Path) -> str:
    """Return a digest of a file, or of the files in a directory."""
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


@dataclass(frozen=True)
class OutputDirectory:
    """The directory that receives a command's results.

    Attributes:
        path: The directory, which need not exist.
        overwrite: Whether earlier results may be replaced.
        inputs: The files that the command reads. They are never replaced or removed.
    """

    path: Path
    overwrite: bool
    inputs: Collection[Path] = ()

    def validate_destination(self, result_pattern: re.Pattern[str] | None = None) -> None:
        """Check that results can be written. This creates nothing.

        Args:
            result_pattern: Matches the names of the files that the results may be exported to.

        Raises:
            ValueError: If the directory is not writable, or a result could replace an input.
            FileExistsError: If a result could replace another file, and `overwrite` is False.
        """
        path = self.path.resolve()
        ancestor = next(parent for parent in (path, *path.parents) if parent.exists())
        if not ancestor.is_dir():
            raise ValueError(f"{ancestor} is a file, but -o needs a directory.")
        for source in self.inputs:
            if path.is_relative_to(source.resolve()):
                raise ValueError(f"The output directory {self.path} is inside the input {source}.")
        try:
            TemporaryDirectory(prefix=".ppfusion-", dir=ancestor).cleanup()
        except OSError as error:
            raise ValueError(
                f"Cannot write to the output directory {self.path}: {error.strerror}."
            ) from error
        entries = sorted(self.path.iterdir()) if ancestor == path else []
        self._validate_targets(
            entry
            for entry in entries
            if entry.name in (FIT_NAME, REPORT_NAME)
            or (result_pattern and result_pattern.fullmatch(entry.name))
        )

    @contextmanager
    def stage_results(self) -> Iterator[Path]:
        """Yield a temporary directory. If the block succeeds, its entries become the results.

        With `overwrite`, the last run's other results are removed, unless they have been edited.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".ppfusion-", dir=self.path) as name:
            staging, discarded = Path(name, "new"), Path(name, "old")
            staging.mkdir()
            discarded.mkdir()
            yield staging
            names = [entry.name for entry in sorted(staging.iterdir())]
            self._validate_targets(self.path / name for name in names)
            # Every run replaces the saved fit, which may be too large to read again.
            digests = {name: _compute_digest(staging / name) for name in names if name != FIT_NAME}
            earlier_digests = self._read_manifest()
            for entry in sorted(self.path.iterdir()):
                is_stale = entry.name in earlier_digests and entry.name not in names
                if is_stale and not (self.overwrite and self._find_input(entry) is None):
                    digests[entry.name] = earlier_digests[entry.name]
                elif (is_stale and _compute_digest(entry) == earlier_digests[entry.name]) or (
                    entry.name in names and entry.is_dir()
                ):
                    entry.replace(discarded / entry.name)
            (staging / MANIFEST_NAME).write_text(json.dumps(digests, indent=1), encoding="utf-8")
            for name in (*names, MANIFEST_NAME):
                (staging / name).replace(self.path / name)

    def _find_input(self, target: Path) -> Path | None:
        """Return the input that replacing `target` would destroy, if there is one."""
        for source in self.inputs if target.exists() else ():
            is_same = source.exists() and source.samefile(target)
            if is_same or source.resolve().is_relative_to(target.resolve()):
                return source
        return None

    def _validate_targets(self, targets: Iterable[Path]) -> None:
        targets = list(targets)
        for target in targets:
            if source := self._find_input(target):
                raise ValueError(
                    f"The input {source} has the name of a result in {self.path}, and would be "
                    "replaced. Rename it, or choose another output directory."
                )
            if target.is_dir() and target.suffix != ".zarr":
                raise ValueError(f"{target} is a directory, but a result needs its name.")
        if not self.overwrite:
            refuse_existing_files(targets)

    def _read_manifest(self) -> dict[str, str]:
        """Return the digests of the last run's results. Without a valid manifest there are none."""
        try:
            return dict(json.loads((self.path / MANIFEST_NAME).read_bytes()))
        except OSError, ValueError, TypeError:
            return {}
