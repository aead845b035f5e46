import numpy as np
import pytest
from expectations import gives, refuses
from harness import check, normal, single


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_variance_survives_a_large_mean():
    x, expected = np.float32([[[0, 1, 2, 3]]]) + 40000, np.float32([[[-3, -1, 1, 3]]]) / 5**0.5
    one, zero = np.float32([1]), np.float32([0])
    gives(expected, "LayerNormalization", x, np.ones(4, np.float32))
    gives(expected, "InstanceNormalization", x, one, zero)
    gives(expected, "GroupNormalization", x, one, zero, num_groups=1, opset=21)
    gives(expected, "MeanVarianceNormalization", x, axes=[2])


@pytest.mark.parametrize("scale", [(3, 4), (4,), (2, 1, 1), ()])
def test_layer_norm_broadcasts_its_scale(scale):
    x, gain, bias = normal(2, 3, 4), normal(*scale), normal(3, 1)
    gives(standardized(x, (1, 2)) * gain + bias, "LayerNormalization", x, gain, bias, axis=1)


def test_layer_norm_statistics_have_the_stash_type():
    x = np.float16([[300, 500]])
    expected = [np.float16([[-1, 1]]), np.float32([[400]]), np.float32([[0.01]])]
    gives(expected, "LayerNormalization", x, np.float16([1, 1]))


def test_rms_norm_has_the_type_of_its_scale():
    x, scale = np.float16([300, -300]), np.float32([1, 2])
    gives(np.float32([1, -2]), "RMSNormalization", x, scale, opset=23)


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 3, 5), (0, 6, 2)])
def test_group_norm_scaled_by_group_in_opset_18(shape):
    x, scale, bias = normal(*shape), normal(2), normal(2, seed=1)
    groups = x.reshape(shape[0], 2, np.prod(shape[1:]) // 2)
    expected = (standardized(groups, 2) * scale[:, None] + bias[:, None]).reshape(shape)
    gives(expected, "GroupNormalization", x, scale, bias, num_groups=2, opset=18)
    gives(
        expected, "GroupNormalization", x, scale.repeat(3), bias.repeat(3), num_groups=2, opset=21
    )


def statistics(*shape):
    return [normal(*shape, seed=i) ** 2 for i in range(4)]


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 2, 2, 2), (0, 3, 2)])
def test_batch_norm(shape):
    check(*single("BatchNormalization", normal(*shape), *statistics(3)))


def test_batch_norm_per_element_in_opset_7():
    check(*single("BatchNormalization", normal(2, 3, 4), *statistics(3, 4), spatial=0, opset=7))


@pytest.mark.parametrize("options", [{"opset": 9}, {"training_mode": 1}])
def test_batch_norm_in_training(options):
    x, (scale, bias, mean, variance) = normal(5, 3), statistics(3)
    expected = [
        standardized(x, 0) * scale + bias,
        (mean + x.mean(0)) / 2,
        (variance + x.var(0)) / 2,
    ]
    gives(expected, "BatchNormalization", x, scale, bias, mean, variance, momentum=0.5, **options)


def test_lp_norm_of_zero_huge_and_tiny_rows():
    x = np.float64([[0, 3e200, 3e-200], [0, -4e200, 4e-200]])
    gives(np.float64([[0, 3, 3], [0, -4, 4]]) / 5, "LpNormalization", x, axis=0)
    gives(np.float64([[0, 3, 3], [0, -4, 4]]) / 7, "LpNormalization", x, axis=0, p=1)


def test_lrn_with_an_even_size_reaches_further_up():
    x = np.float32([[1, 2, 3]])
    gives(x / np.float32([5, 13, 9]), "LRN", x, size=2, alpha=2.0, beta=1.0, bias=0.0)
    check(*single("LRN", normal(2, 4, 3, 3), size=9, alpha=0.5))


def test_bad_operands_are_refused():
    x, three = normal(2, 3, 4), normal(3)
    refuses("the scale", "LayerNormalization", x, three)
    refuses("axis 3", "RMSNormalization", x, normal(4), axis=3, opset=23)
    refuses("channels", "InstanceNormalization", x, three, normal(4))
    refuses("channels", "BatchNormalization", x, *statistics(2))
    refuses("training", "BatchNormalization", x, *statistics(3), outputs=3)
    for groups in (0, 2):
        refuses("groups", "GroupNormalization", x, three, three, num_groups=groups, opset=21)
    refuses("p cannot be 3", "LpNormalization", x, p=3)
    refuses("positive", "LRN", x, size=0)
    refuses("lacks channels", "LRN", three, size=1)
