"""`python -m plumbfit` is the command line."""

from plumbfit.cli import main

raise SystemExit(main())
