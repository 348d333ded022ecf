"""The same as `flows train`."""

import sys

from flows.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
