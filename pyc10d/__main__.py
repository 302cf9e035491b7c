"""Makes ``python -m pyc10d`` the same as the ``pyc10d`` script."""

import sys

from pyc10d.cli import main

if __name__ == "__main__":
    sys.exit(main())
