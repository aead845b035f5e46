import numpy as np
import pytest
from expectations import gives, refuses
from harness import check, normal, single


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((2, 0), (0, 3)),
        ((0, 2, 4), (4, 3)),
        ((2, 259, 17), (17, 67)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matmul_shapes(left, right, dtype):
    a, b = normal(*left).astype(dtype), normal(*right, seed=1).astype(dtype)
    gives(np.asarray(a @ b), "MatMul", a, b)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_integer_products_are_exact_and_wrap(dtype):
    x = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(5, 5), dtype=dtype)
    gives(x @ x, "MatMul", x, x)


@pytest.mark.parametrize("bias", [(), (4,), (3, 1), (3, 4)])
def test_gemm(bias):
    options = {"transA": 1, "transB": 1, "alpha": 0.5, "beta": -2.0, "opset": 7}
    check(*single("Gemm", normal(5, 3), normal(4, 5), normal(*bias), **options))


def test_gemm_factors():
    one = np.float32([[1]])
    gives(one, "Gemm", one, one, one * np.nan, beta=0.0)
    gives(
        np.int32([[7]]), "Gemm", np.int32([[3]]), np.int32([[3]]), np.int32(5), alpha=0.5, beta=0.5
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("abcd,dcef->feba", [(2, 3, 4, 5), (5, 4, 2, 3)]),
        ("ij,jk,kl", [(2, 3), (3, 4), (4, 5)]),
        ("ij,ij,ij->i", [(2, 3), (2, 3), (2, 3)]),
        ("...ij,...j->...i", [(2, 1, 3, 4), (5, 4)]),
        ("a...b,b", [(2, 3, 4, 5), (5,)]),
        ("ij,ij", [(1, 3), (3, 1)]),
        ("i, j", [(2,), (3,)]),
        (",ba", [(), (2, 3)]),
        ("aB", [(2, 3)]),
        ("ij->ij", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iji->ji", [(3, 2, 3)]),
        ("...ii,ik->k...", [(2, 3, 3), (3, 4)]),
        ("abc,cd->d", [(2, 3, 4), (4, 5)]),
        ("abc,bcd", [(2, 0, 3), (0, 3, 4)]),
        ("abc,cd", [(0, 2, 3), (3, 4)]),
    ],
)
@pytest.mark.parametrize("constant", [False, True])
def test_einsum(equation, shapes, constant):
    operands = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    expected = np.asarray(np.einsum(equation, *operands))
    fixed = range(len(shapes)) if constant else ()
    gives(expected, "Einsum", *operands, equation=equation, constant=fixed)


def test_determinants():
    x = normal(2, 3, 6, 6)
    gives(np.linalg.det(x), "Det", x)
    gives(np.float32([-1, 0]), "Det", np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]]]))
    gives(np.float32([1, 1]), "Det", normal(2, 0, 0))


def test_a_nan_reaches_the_determinant_of_a_singular_matrix():
    gives(np.array(np.nan, "f"), "Det", np.float32([[0, 1], [0, np.nan]]))


def test_grouped_matmul():
    x, weights, bias = normal(9, 4), normal(3, 5, 4), normal(3, 5)
    groups = np.random.default_rng(0).integers(3, size=(9, 2), dtype=np.int32)
    expected = np.einsum("mk,msnk->msn", x, weights[groups]) + bias[groups]
    gives(expected, "GroupedMatMul", x, weights, groups, bias, transB=1, opset=29)
    for shift in (-1, 1):
        refuses("out of range", "GroupedMatMul", x, weights, groups + shift, transB=1, opset=29)


def test_bad_operands_are_refused():
    x = normal(2, 3)
    refuses("cannot multiply", "MatMul", x, x)
    refuses("cannot multiply", "MatMul", x, normal())
    refuses("does not broadcast", "Gemm", x, x, normal(3, 2, 2), transB=1)
    refuses("square", "Det", x)
    refuses("diagonal", "Einsum", x, equation="ii")
    refuses("needs 3 axes", "Einsum", x, equation="ijk")
    refuses("not for 1 inputs", "Einsum", x, equation="ij,jk")
    refuses("cannot multiply|do not broadcast", "Einsum", x, x, equation="ij,jk")
    for equation in ["i1", "i..", "......", "ij->i->j", "ié"]:
        refuses("malformed", "Einsum", x, equation=equation)
    for equation in ["ij->ii", "ij->k"]:
        refuses("the output of", "Einsum", x, equation=equation)
