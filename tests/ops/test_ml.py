import statistics

import numpy as np
import pytest
from harness import check, normal, parse, reference, single
from onnx import numpy_helper

import graphkiln

TESTS = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
# Few values, so that features often equal thresholds.
LEVELS = np.array([-np.inf, -1, 0, 0.5, 1, np.inf], np.float32)


def ml(op_type, *inputs, **attributes):
    outputs = 2 if op_type.endswith("Classifier") else 1
    return single(f"ai.onnx.ml.{op_type}", *inputs, outputs=outputs, **attributes)


def reals(count, seed=0):
    return normal(count, seed=seed).tolist()


def forest(prefix, targets, tests=TESTS, trees=11, lowest=-1.0):
    """The attributes of random trees of uneven depth, on four features."""
    random = np.random.default_rng([targets, trees])
    nodes, votes = [], []
    for tree in range(trees):
        size = 1
        for node in range(40):
            if node == size:
                break
            mode = random.choice(tests) if size < 30 and random.random() < 0.7 else "LEAF"
            children = (0, 0) if mode == "LEAF" else (size, size + 1)
            test = random.integers(4), float(random.choice(LEVELS)), random.integers(2)
            nodes.append((tree, node, str(mode), *children, *test))
            size += 0 if mode == "LEAF" else 2
            if mode == "LEAF":
                votes += [(tree, node, t, random.uniform(lowest, 1) / 5) for t in range(targets)]
    names = "treeids nodeids modes truenodeids falsenodeids featureids values"
    keys = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    keys += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(keys, map(list, columns), strict=True))


def samples(rows):
    return np.random.default_rng(rows).choice([*LEVELS, np.float32("nan")], (rows, 4))


@pytest.mark.parametrize("rows", [1, 203])
@pytest.mark.parametrize("tests", [TESTS[:4], TESTS])
@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_regression_trees(rows, tests, aggregate):
    attributes = {"n_targets": 2, "aggregate_function": aggregate, "base_values": [0.5, -1.0]}
    check(*ml("TreeEnsembleRegressor", samples(rows), **forest("target", 2, tests), **attributes))


@pytest.mark.parametrize(
    ("classes", "voted", "lowest", "transform"),
    [
        *((3, 3, -1, transform) for transform in ("NONE", "SOFTMAX", "SOFTMAX_ZERO", "LOGISTIC")),
        (2, 1, 0, "NONE"),
        (2, 1, -1, "NONE"),
        (2, 1, -1, "LOGISTIC"),
    ],
)
def test_classification_trees(classes, voted, lowest, transform):
    attributes = forest("class", voted, trees=5, lowest=lowest)
    attributes |= {"classlabels_strings": [*"xyz"[:classes]], "post_transform": transform}
    check(*ml("TreeEnsembleClassifier", samples(70), **attributes))


def test_a_tie_goes_to_the_first_class():
    trees = list(range(10))
    zeros = "nodeids truenodeids falsenodeids featureids"
    attributes = {f"nodes_{name}": [0] * 10 for name in zeros.split()}
    attributes |= {"nodes_treeids": trees, "nodes_modes": ["LEAF"] * 10, "nodes_values": [0.0] * 10}
    attributes |= {"class_treeids": trees[:5], "class_nodeids": [0] * 5, "class_ids": [0] * 5}
    attributes |= {"class_weights": [0.1] * 5, "classlabels_int64s": [7, 8]}
    model = ml("TreeEnsembleClassifier", samples(1), **attributes)
    check(*model, [np.array([7]), np.full((1, 2), 0.5, np.float32)])


def stump(**changes):
    tensor = numpy_helper.from_array
    attributes = {
        "n_targets": 1,
        "tree_roots": [0],
        "nodes_modes": tensor(np.array([0], np.uint8)),
        "nodes_splits": tensor(np.array([1 + 1e-12])),
        "leaf_weights": tensor(np.array([1e-50, 2])),
        "leaf_targetids": [0, 0],
        **{f"nodes_{name}": [0] for name in ("featureids", "truenodeids")},
        **{f"nodes_{name}": [1] for name in ("trueleafs", "falseleafs", "falsenodeids")},
    }
    return ml("TreeEnsemble", np.array([[1 + 1e-12], [1 + 2e-12]]), **attributes | changes)


def test_a_root_need_not_have_the_lowest_number():
    model, feeds = ml(
        "TreeEnsembleRegressor",
        np.float32([[0], [2]]),
        n_targets=1,
        nodes_nodeids=[2, 0, 1],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_values=[1.0, 0, 0],
        nodes_falsenodeids=[1, 0, 0],
        **{f"nodes_{name}": [0] * 3 for name in ("treeids", "featureids", "truenodeids")},
        target_treeids=[0, 0],
        target_nodeids=[0, 1],
        target_ids=[0, 0],
        target_weights=[10.0, 20.0],
    )
    assert reference(model, feeds)[0].tolist() == [[10], [20]]
    check(model, feeds)


def test_trees_keep_float64():
    check(*stump(), [np.array([[1e-50], [2]])], tolerance=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_trueleafs": [0]}, "cycle"),
        ({"nodes_falsenodeids": [2]}, "no leaf 2"),
        ({"tree_roots": [-1]}, "no node -1"),
        ({"nodes_featureids": [-1]}, "feature -1"),
        ({"nodes_featureids": [1]}, "has 1 features, but it needs 2"),
        ({"nodes_featureids": [0, 0]}, "has 2 entries"),
        ({"leaf_targetids": [0, 1]}, "votes for 1"),
        ({"post_transform": 9}, "cannot be 9"),
    ],
)
def test_malformed_trees(change, message):
    model, feeds = stump(**change)
    with pytest.raises(graphkiln.Error, match=message):
        graphkiln.load(model).run(feeds)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC"])
def test_linear_models(transform):
    attributes = {"coefficients": reals(33), "intercepts": reals(3), "post_transform": transform}
    check(*ml("LinearClassifier", normal(70, 11), classlabels_ints=[5, 7, 9], **attributes))
    check(*ml("LinearRegressor", normal(70, 11), targets=3, **attributes))


def test_probit_is_exact():
    x = np.array([[1e-30], [0.01], [0.5], [0.9]], np.float32)
    expected = np.array([[statistics.NormalDist().inv_cdf(p)] for p in x[:, 0].tolist()], "f")
    check(*ml("LinearRegressor", x, coefficients=[1.0], post_transform="PROBIT"), [expected], 1e-7)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize(("classes", "calibrated"), [(2, False), (2, True), (4, False), (4, True)])
def test_support_vector_machines(kernel, classes, calibrated):
    counts, pairs = [2, 3, 1, 4][:classes], classes * (classes - 1) // 2
    x, vectors = normal(20, 3), sum(counts)
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 2.0]}
    shared["support_vectors"] = reals(3 * vectors)
    odds = {"prob_a": reals(pairs, 1), "prob_b": reals(pairs, 2)} if calibrated else {}
    duels = {"coefficients": reals(vectors * (classes - 1), 3), "rho": reals(pairs, 4)}
    labels = {"classlabels_ints": list(range(classes)), "vectors_per_class": counts}
    check(*ml("SVMClassifier", x, **shared, **odds, **duels, **labels))
    regression = {"n_supports": vectors, "coefficients": reals(vectors), "rho": [0.25]}
    check(*ml("SVMRegressor", x, one_class=int(calibrated), **shared, **regression))


WORDS = np.array([["a", "é"], ["", "a"]], object)
NUMBERS = np.array([[1, -7], [2**60 + 1, 0]])
GAPS = np.array([[np.nan, 0], [0, 0], [-3, np.nan]], np.float32)
PAIRS = {"cats_strings": ["a", "é"], "cats_int64s": [2**60 + 1, 1]}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Scaler", [normal(3, 2)], {"offset": [1.0, 2.0], "scale": [3.0, 4.0]}),
        ("Scaler", [NUMBERS.astype(np.int32)], {"offset": [1.0], "scale": [0.5]}),
        *(("Normalizer", [np.nan_to_num(GAPS, nan=2)], {"norm": n}) for n in ("MAX", "L1", "L2")),
        ("Imputer", [GAPS], {"imputed_value_floats": [1.0, 2.0], "replaced_value_float": np.nan}),
        ("Imputer", [NUMBERS], {"imputed_value_int64s": [2**60 + 3], "replaced_value_int64": -7}),
        ("ArrayFeatureExtractor", [WORDS[0], np.array([[1], [0], [1]])], {}),
        ("FeatureVectorizer", [normal(2, 3), normal(2, 1)], {"inputdimensions": [2, 3]}),
        ("OneHotEncoder", [WORDS], {"cats_strings": ["é", "a", "z"]}),
        ("OneHotEncoder", [np.array([1.5, 4], np.float32)], {"cats_int64s": [4, 1]}),
        ("CategoryMapper", [WORDS], PAIRS),
        ("CategoryMapper", [NUMBERS], PAIRS | {"default_string": "?"}),
        ("LabelEncoder", [NUMBERS], {"keys_int64s": [2**60, 1], "values_floats": [1.0, 2.0]}),
    ],
)
def test_preprocessing(op_type, inputs, attributes):
    check(*ml(op_type, *inputs, **attributes))


def test_nan_may_be_a_key():
    model = ml("LabelEncoder", GAPS, keys_floats=[np.nan, 0.0], values_int64s=[5, 6])
    check(*model, [np.array([[5, 6], [6, 6], [-1, 5]])])


def test_an_unknown_category_may_be_an_error():
    model, feeds = ml("OneHotEncoder", WORDS, cats_strings=["a"], zeros=0)
    with pytest.raises(graphkiln.InputError, match="none of its categories"):
        graphkiln.load(model).run(feeds)


@pytest.mark.parametrize(
    "keys", [{"classlabels_strings": ["é", "b"]}, {"classlabels_int64s": [9, 2]}]
)
def test_zip_map_gives_dicts(keys):
    model, feeds = ml("ZipMap", normal(3, 2), **keys)
    assert graphkiln.load(model).run(feeds)["y0"] == reference(model, feeds)[0]


@pytest.mark.parametrize(
    ("key", "node", "given", "expected"),
    [
        ("string", 'DictVectorizer<string_vocabulary = ["a", "c"]>', {"c": 8, "z": 1}, [0, 8]),
        ("int64", "DictVectorizer<int64_vocabulary = [5, 3]>", {}, [0, 0]),
        ("int64", "CastMap", {7: 1.5, -2: 3}, [3, 1.5]),
        ("int64", 'CastMap<map_form = "SPARSE", max_map = 3>', {7: 1.5, 1: 3}, [0, 3, 0]),
    ],
)
def test_maps_as_inputs(key, node, given, expected):
    model = parse(f"g (map({key}, float) m) => (y) {{ y = ai.onnx.ml.{node}(m) }}")
    check(model, {"m": given}, [np.array([expected], np.float32)])


def test_keys_cannot_be_chosen_to_share_a_bucket():
    keys = np.arange(170_000) * 172_933  # The buckets of libstdc++'s table at that size.
    tables = dict.fromkeys(["keys_tensor", "values_tensor"], numpy_helper.from_array(keys))
    model, feeds = ml("LabelEncoder", keys, **tables)
    model.opset_import[2].version = 4
    check(model, feeds, [keys])
