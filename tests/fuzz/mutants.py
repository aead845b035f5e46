"""Loads and runs mutants of valid models, with the optimizer off and on."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import seeds
from mutations import DATA_BYTES, DATA_FILE, mutant
from trials import exercise, isolated


def try_mutants(models, numbers):
    """Returns how many ran, and a report by number on each that was not even properly refused."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mutant.onnx")
        Path(folder, DATA_FILE).write_bytes(bytes(i % 251 for i in range(DATA_BYTES)))

        def attempt(number):
            os.environ["GRAPHKILN_CHECK_MEMORY"] = "1"
            # From memory, a sanitizer sees reads past the end. External data needs a folder.
            source = mutant(models, number)
            if b"offset" in source:
                path.write_bytes(source)
                source = path
            return exercise(source, optimize=False) & exercise(source, optimize=True)

        return isolated(attempt, numbers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=Path)
    parser.add_argument("findings", type=Path)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    options = parser.parse_args()
    models = seeds.read(options.seeds)
    ran, reports = try_mutants(models, range(options.first, options.first + options.count))
    options.findings.mkdir(parents=True, exist_ok=True)
    for number, report in reports.items():
        (options.findings / f"mutant-{number}.onnx").write_bytes(mutant(models, number))
        (options.findings / f"mutant-{number}.txt").write_text(report)
    print(f"{options.count} mutants of {len(models)} models: {ran} ran, {len(reports)} failed")
    return bool(reports)


if __name__ == "__main__":
    sys.exit(main())
