"""`python -m transformers_ut.cli`, for launchers such as `accelerate launch` and `torchrun`."""

import sys

from . import main

if __name__ == "__main__":
    sys.exit(main())
