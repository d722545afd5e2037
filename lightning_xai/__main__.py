"""``python -m lightning_xai`` is the ``lightning_xai`` command."""

import sys

from lightning_xai.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
