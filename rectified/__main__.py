"""`python -m rectified`, for where the command is not on the path."""

import sys

from rectified.cli.main import main

sys.exit(main())
