"""Makes `python -m trialwatch` the same as the `trialwatch` command."""

import sys

from trialwatch._commands.main import main

if __name__ == "__main__":
    sys.exit(main())
