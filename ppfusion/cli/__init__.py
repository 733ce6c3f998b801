"""The command line. Only the module of the selected command is imported, after parsing."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from ppfusion.cli.parser import build_parser

INTERRUPTED_STATUS = 130
# New objects between collections. Later imports would trigger hundreds at the default of 2,000.
COLLECTION_THRESHOLD = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status.

    Args:
        argv: The arguments. With None they come from `sys.argv`, as the process's own command.
    """
    arguments = vars(build_parser().parse_args(argv))
    try:
        # Importing JAX creates many objects and no garbage, so the collector need not scan them.
        if argv is None:
            gc.disable()
        command = import_module(f"ppfusion.cli.{arguments.pop('module')}")
        if argv is None:
            gc.freeze()
            gc.set_threshold(COLLECTION_THRESHOLD)
            gc.enable()
        command.run_command(arguments)
        if argv is None:
            gc.freeze()  # The exit would scan every object again.
    except (ValueError, OSError, MemoryError) as error:
        print(f"ppfusion: {' '.join(str(error).split()) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ppfusion: interrupted; earlier results are unchanged.", file=sys.stderr)
        return INTERRUPTED_STATUS
    return 0
