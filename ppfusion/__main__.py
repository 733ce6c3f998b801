"""`python -m ppfusion`."""

from ppfusion.cli import main

raise SystemExit(main())
