"""The `sandboxer` command."""

import signal
import sys

from . import _native


def main() -> int:
    # Python's own handler would only take note of a Ctrl-C, for an interpreter that is not running.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
