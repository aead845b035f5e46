"""Unicode's general categories in patterns.

To write their table for another version of Unicode, install that `unicodedata2` and run this file.
"""

import itertools
import re
import string
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from harness import check, single

TABLE = Path(__file__).parents[2] / "cpp" / "ops" / "text" / "category_table.h"
FRAME = """\
// Written by tests/ops/test_categories.py, from the Unicode Character Database {version}.

#pragma once

#include <string_view>

namespace graphkiln {{

// Each run of characters is the code of their category and, unless it is one, their number.
// clang-format off
constexpr std::string_view kCategoryNames = "{names}";
constexpr std::string_view kCategoryCodes = "{codes}";
constexpr std::string_view kCategoryRuns =
{runs};
// clang-format on

}}  // namespace graphkiln
"""
NAMES = "CnCcCfCoCsLlLmLoLtLuMcMeMnNdNlNoPcPdPePfPiPoPsScSkSmSoZlZpZs"
CODES = dict(zip(textwrap.wrap(NAMES, 2), string.ascii_letters, strict=False))


def table(database):
    categories = (database.category(chr(code)) for code in range(sys.maxunicode + 1))
    runs = [(CODES[name], len(list(run))) for name, run in itertools.groupby(categories)]
    text = "".join(code + (str(length) if length > 1 else "") for code, length in runs)
    return FRAME.format(
        version=database.unidata_version,
        names=NAMES,
        codes="".join(CODES.values()),
        runs="\n".join(f'    "{line}"' for line in textwrap.wrap(text, 94)),
    )


@pytest.fixture(scope="module")
def characters():
    """The first and last of each run in the table."""
    text = re.sub(r'["\s]', "", TABLE.read_text().split("kCategoryRuns =")[1].split(";")[0])
    ends = list(itertools.accumulate(int(n or 1) for n in re.findall(r"\D(\d*)", text)))
    assert ends[-1] == sys.maxunicode + 1
    codes = sorted({0, *ends[:-1], *(end - 1 for end in ends)} - {0xD800, 0xDFFF})
    return np.array([chr(code) for code in codes], object)


@pytest.mark.parametrize(
    "pattern",
    [
        *(rf"\p{{{name}}}" for name in list(CODES)[1:]),
        *(rf"\p{letter}" for letter in "CLMNPSZ"),
        *(r"\PL", r"\p{^N}", r"\P{^Lu}", r"[\pL\d_]", r"[^\pL\pM]", r"\p{Any}"),
    ],
)
def test_classes_are_those_of_re2(pattern, characters):
    check(*single("RegexFullMatch", characters, opset=20, pattern=pattern))


if __name__ == "__main__":
    import unicodedata2

    TABLE.write_text(table(unicodedata2))
