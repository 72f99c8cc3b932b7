"""`python -m lofarfa`."""

import sys

from lofarfa.cli import main

if __name__ == "__main__":
    sys.exit(main())
