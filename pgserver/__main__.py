import sys

from pgserver.cli import main

sys.exit(main())
