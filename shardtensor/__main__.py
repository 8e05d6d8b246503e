"""``python -m shardtensor``, the form that ``torchrun -m`` needs."""

import sys

from shardtensor._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
