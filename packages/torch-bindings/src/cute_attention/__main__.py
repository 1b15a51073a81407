"""`python -m cute_attention` is the `cute-attention` command."""

import sys

from ._cli import main

sys.exit(main())
