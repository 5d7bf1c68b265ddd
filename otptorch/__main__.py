"""`python -m otptorch`, which is the same as the `otptorch` command."""

import sys

from otptorch.cli import main

if __name__ == "__main__":
    sys.exit(main())
