"""`python -m sdfg_mma` is the command `sdfg-mma`."""

from sdfg_mma.cli import main

raise SystemExit(main())
