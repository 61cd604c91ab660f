"""`python -m retrace_cli`."""

import sys

from retrace_cli.main import main

if __name__ == "__main__":
    sys.exit(main())
