"""The same as ``dakb test``."""

import sys

from dakb_cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
