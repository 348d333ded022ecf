"""The same as `flows evaluate`."""

import sys

from flows.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
