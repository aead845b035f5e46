import sys

from graphkiln.cli import main

sys.exit(main())
