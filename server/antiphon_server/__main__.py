import sys

from antiphon_server.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
