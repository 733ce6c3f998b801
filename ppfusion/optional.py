"""Deferred imports of dependencies that are optional or slow to import."""

from importlib import import_module
from types import ModuleType


def import_optional(module: str, extra: str | None = None) -> ModuleType:
    """Import a third-party module at the time it is needed.

    Args:
        module: The dotted module name.
        extra: The extra of ppfusion that installs it, or None for a core dependency.

    Raises:
        ValueError: If the module is not installed. The message names the extra.
    """
    try:
        return import_module(module)
    except ImportError as error:
        requirement = f"ppfusion[{extra}]" if extra else "ppfusion"
        raise ValueError(
            f"The package {module.partition('.')[0]!r} is required. "
            f"Install it with: pip install '{requirement}'"
        ) from error
