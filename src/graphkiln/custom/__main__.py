"""`python -m graphkiln.custom`: what a build of C++ operators needs."""

import argparse
import sys
from pathlib import Path

from graphkiln._base.files import replacing
from graphkiln.custom import cmake_dir, glue
from graphkiln.errors import Error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m graphkiln.custom")
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--cmake-dir", action="store_true", help="print the CMake package's folder")
    choice.add_argument(
        "--glue", nargs=2, type=Path, metavar=("SCHEMAS", "HEADER"), help="generate a C++ header"
    )
    arguments = parser.parse_args()
    if arguments.cmake_dir:
        print(cmake_dir())
        return
    schemas, header = arguments.glue
    try:
        text = glue.generate(schemas.read_text("utf-8-sig"), str(schemas))
        with replacing(header) as file:
            file.write(text.encode())
    except (Error, OSError, UnicodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
