"""The same as ``dakb train``, but always with MM's runner and its full log."""

import sys

from dakb_cli import main

if __name__ == "__main__":
    sys.exit(main(["train", "--verbose", *sys.argv[1:]], always_use_runner=True))
