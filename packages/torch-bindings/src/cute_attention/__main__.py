"""`python -m cute_attention` is the `cute-attention` command."""

import sys

from ._cli.main import main

sys.exit(main())
