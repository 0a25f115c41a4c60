"""`python -m dpt`, which `torchrun -m dpt` needs."""

import sys

from dpt.cli import main

if __name__ == "__main__":
    sys.exit(main())
