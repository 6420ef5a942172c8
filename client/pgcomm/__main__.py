"""`python -m pgcomm` is the `pgcomm` command."""

import sys

from pgcomm._cli import main

if __name__ == "__main__":
    sys.exit(main())
