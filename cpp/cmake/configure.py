"""Runs toolchain.configure from the source tree, where Graphkiln itself cannot be imported yet."""

import sys
from pathlib import Path

# Last on the path, so that the package's other modules shadow nothing.
sys.path.append(str(Path(__file__).parents[2] / "src" / "graphkiln"))

from toolchain.configure import main

sys.exit(main())
