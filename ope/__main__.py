"""`python -m ope` is the `ope` command."""

import sys

from ope.cli.command import main

if __name__ == "__main__":
    sys.exit(main())
