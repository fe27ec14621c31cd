"""`python -m jaxdata` is the `jaxdata` command."""

import sys

from jaxdata._cli import main

if __name__ == "__main__":
    sys.exit(main())
