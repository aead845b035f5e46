"""`torch.compile(backend="graphkiln")` against eager PyTorch."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphkiln

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def loads(monkeypatch):
    """Weak references to the models that have been loaded."""
    from graphkiln.pytorch import runner

    def recorded(*arguments):
        models.append(weakref.ref(model := graphkiln.Model(*arguments)))
        return model

    models = []
    monkeypatch.setattr(runner, "Model", recorded)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield models


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="graphkiln", dynamic=dynamic, options=options)


def check(fast, eager, *arguments, **tolerances):
    mine, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    results = fast(*mine)
    torch.testing.assert_close((results, mine), (eager(*theirs), theirs), **tolerances)
    return results


def small():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).eval()


def resized(x, **options):
    return F.interpolate(x[None, None], mode="bilinear", **options)


def test_a_cnn_is_compiled_twice_for_any_number_of_shapes(loads):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval()
    fast = compiled(net)
    for batch, size in ((2, 12), (3, 17), (5, 9), (4, 30)):
        check(fast, net, torch.randn(batch, 3, size, size + 2))
    assert len(loads) == 2
    assert all(len(model().inputs) == 1 for model in loads)  # no weights, and no sizes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_transformers_encoder(loads, mode):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    with mode():
        net = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))
        fast = compiled(net.eval(), dynamic=True)
        for batch, length in ((3, 7), (4, 20), (5, 5)):
            mask = torch.arange(length) < torch.randint(1, length, (batch, 1))
            check(fast, net, torch.randint(99, (batch, length)), mask.long())
    (model,) = loads
    assert sum("Attention" in node.type for node in model()._core.graph().nodes) == 1


def step(net):
    net[0].weight.grad = torch.ones(16, 8)
    torch.optim.SGD([net[0].weight], lr=0.1).step()


CHANGES = {
    "in place": lambda net: net[0].weight.mul_(2),
    "one element of data": lambda net: net[3].bias.data[2].add_(1),
    "numpy": lambda net: net[3].weight.detach().numpy().fill(1),
    "other data": lambda net: setattr(net[0].weight, "data", torch.randn(16, 8)),
    "other parameter": lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn(16, 8))),
    "other layer": lambda net: net.__setitem__(3, nn.Linear(16, 4).eval()),
    "state dict": lambda net: net.load_state_dict(small().state_dict()),
    "buffer": lambda net: net[1].running_mean.add_(1),
    "optimizer": step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_shows_in_every_graph(change):
    net, inputs = small(), [torch.randn(2, 8), torch.randn(3, 8)]
    fast = compiled(net, dynamic=False)
    before = [check(fast, net, x) for x in inputs]
    CHANGES[change](net)
    for x, old in zip(inputs, before, strict=True):
        assert not torch.allclose(check(fast, net, x), old)


@pytest.mark.parametrize("owner", ["pytorch", "numpy", "file", "shared"])
def test_a_write_through_an_earlier_view_shows(owner, tmp_path):
    net, x = small(), torch.randn(2, 8)
    if owner == "file":
        torch.save(net.state_dict(), tmp_path / "w.pt")
        net.load_state_dict(torch.load(tmp_path / "w.pt", mmap=True), assign=True)
    elif owner == "shared":
        net.share_memory()
    elif owner == "numpy":
        net[3].bias.data = torch.from_numpy(array := np.ones(4, np.float32))
    view = array if owner == "numpy" else net[3].bias.detach().numpy()
    fast = compiled(net)
    before = check(fast, net, x)
    view[3] += 1
    assert not torch.allclose(check(fast, net, x), before)


@pytest.mark.parametrize("origin", ["new", "loaded", "mapped", "inference"])
def test_weights_that_stay_are_not_read_again(origin, loads, tmp_path, monkeypatch):
    from graphkiln.pytorch import checksums

    with torch.inference_mode(origin == "inference"), torch.no_grad():
        net, x = small(), torch.randn(2, 8)
        if origin in ("loaded", "mapped"):
            torch.save(net.state_dict(), tmp_path / "w.pt")
            net.load_state_dict(torch.load(tmp_path / "w.pt", mmap=origin == "mapped"), assign=True)
        fast, expected = compiled(net), net(x)
        fast(x)
        with monkeypatch.context() as patch:
            patch.delattr(checksums, "_crc32")
            torch.testing.assert_close(fast(x), expected)
        net[3].bias.data.add_(0)
        fast(x)
        assert len(loads) == 1
        net[3].bias.data.add_(1)
        torch.testing.assert_close(fast(x), expected + 1)


def test_each_instance_has_a_model_while_it_lives(loads):
    nets, x = [small() for _ in range(5)], torch.randn(2, 8)
    for index in [*range(5)] * 2:
        check(compiled(nets[index]), nets[index], x)
    assert len(loads) == 5
    del nets[1:]
    gc.collect()
    assert [model() is not None for model in loads] == [True, False, False, False, False]


@pytest.mark.parametrize("change", ["buffer", "other data"])
def test_a_weight_that_keeps_changing_is_an_input_for_a_while(change, loads):
    net, x = small(), torch.randn(2, 8)
    fast = compiled(net)
    for _ in range(20):
        CHANGES[change](net)
        check(fast, net, x)
    assert len(loads) == 4 and len(loads[-1]().inputs) == 2
    for _ in range(300):
        fast(x)
    check(fast, net, x)
    assert len(loads) == 5 and len(loads[-1]().inputs) == 1


def test_frozen_weights_are_not_watched_but_instances_stay_apart():
    nets, x = [small(), small()], torch.randn(2, 8)
    for net in nets:
        check(compiled(net, freeze=True), net, x)
        assert not torch._C._is_cow_tensor(net[0].weight)


def test_a_graph_break(loads):
    def function(x):
        y = net(x).t()
        return y.t().view(-1) * 2 if y.sum() > 0 else y.exp()

    net, signs = small(), (100, -100)
    for sign in signs:
        net[3].bias.fill_(sign)
        check(compiled(function), function, torch.randn(3, 8))
    assert len(loads) == 4


def test_inputs_and_buffers_are_mutated(loads):
    def function(x, y):
        x[1:].mul_(2)
        y.add_(x.sum())
        return x + y

    fast, x = compiled(function), torch.randn(3, 4)
    check(fast, function, x, torch.randn(4))
    check(fast, function, x, x)
    net = small().train()
    twin = copy.deepcopy(net)
    for _ in range(3):
        check(compiled(net), twin, torch.randn(5, 8))
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    assert len(loads) == 3


def test_outputs_alias_as_they_do_in_pytorch():
    def function(x):
        y = x + 1
        return x, x.t(), y, y[1], y, y.clone(), x.clone(), x + 1, torch.ones(2), torch.ones(2)

    def scribbling(function):
        def call(x):
            return [result.add_(i) for i, result in enumerate(function(x))]

        return call

    fast = compiled(function)
    for _ in range(2):
        check(scribbling(fast), scribbling(function), torch.randn(3, 4))


@pytest.mark.parametrize("dynamic", [False, True])
def test_layouts(dynamic):
    def function(x):
        return x * 2, x.permute(2, 0, 1).relu()

    fast, x = compiled(function, dynamic), torch.randn(4, 5, 6)
    for view in (x, x.permute(1, 2, 0), x[1:, ::2, 1:4], x[:, :1].expand(4, 3, 6), x[:0]):
        torch.testing.assert_close(fast(view), function(view), check_stride=view.numel() > 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dense_tensors_cross_without_a_copy(dtype, monkeypatch):
    def run(model, feeds, **keywords):
        seen.extend([*feeds.values(), *(results := real(model, feeds, **keywords)).values()])
        return results

    real, seen = graphkiln.Model.run, []
    monkeypatch.setattr(graphkiln.Model, "run", run)
    x = torch.randn(2, 3, 4, 5, dtype=dtype).to(memory_format=torch.channels_last)
    y = compiled(lambda x: x.abs())(x)
    assert (seen[0].data_ptr(), seen[1].ctypes.data) == (x.data_ptr(), y.data_ptr())


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float64", "autocast"])
def test_floating_types(name):
    dtype = getattr(torch, name) if name != "autocast" else torch.float32
    net, tolerance = small().to(dtype), 1e-12 if name == "float64" else 2**-7
    if name == "float64":
        del net[1]  # ONNX holds its epsilon in float32.
    with torch.autocast("cpu", enabled=name == "autocast"):
        check(compiled(net), net, torch.randn(3, 8, dtype=dtype), atol=tolerance, rtol=tolerance)


def test_numbers_go_in_and_out(loads):
    def function(x, count, scale):
        return x[:count] * scale + count, x.shape[0] * count, x.sum() > 0, None

    fast = compiled(function, dynamic=True)
    for rows, count, scale in ((6, 2, 0.5), (9, 4, -3.25), (7, 3, 1e-3)):
        check(fast, function, torch.randn(rows, 5), count, scale)
    assert len(loads) == 1


def attend(x, mask=None, **more):
    return F.scaled_dot_product_attention(x, x, x + 1, mask, **more)


FUNCTIONS = {
    "constant": lambda x: x * torch.tensor([1.0, 2, 3, 4]) + torch.tensor(2),
    "promotion": lambda x: (x > 0) * 3 + x.long() / 2,
    "complex": lambda x: torch.fft.rfft(x) * 2,
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "several results": lambda x: (*x.topk(2), *x.split([1, 3], 1), x.max(1).indices),
    "causal": lambda x: attend(x[None, None], is_causal=True),
    "data-dependent shape": lambda x: x[x > 0] * 2,
    "masked row": lambda x: attend(x[None, None], x[:, :3] > torch.tensor([[0], [9], [-9]])),
    "mask of one column": lambda x: attend(x[None, None], x[:, :1] > 0),
    "attention of three axes": lambda x: attend(x[None], x[:, :3] > 0),
    "no inputs": lambda x: torch.arange(5) * 2,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, loads):
    fast, x = torch.compile(FUNCTIONS[name], backend="graphkiln", fullgraph=True), torch.randn(3, 4)
    check(fast, FUNCTIONS[name], x)
    check(fast, FUNCTIONS[name], -x)
    assert len(loads) == 1


EDGES = torch.tensor([-torch.inf, -200, -1, -1e-9, -0.0, 0, 1e-9, 1, 200, torch.inf, torch.nan])
LARGE = torch.tensor([[-(2**40) - 1, -7, 3], [5, 2**24 + 1, 2**40 + 2]])
# The exporter's own forms of these fail, or give other results.
CORRECTED = {
    "overflow": (
        EDGES,
        lambda x: (
            *(x.expm1(), x.log1p(), F.logsigmoid(x), x.logaddexp(x), x.logaddexp2(2 * x)),
            x[1:-2].logcumsumexp(0),
        ),
    ),
    "signs": (EDGES, lambda x: (x.sign(), x[:-1].signbit(), torch.atan2(x, x[:, None]))),
    "division": (
        LARGE,
        lambda n: (
            *(n.div(3, rounding_mode="floor"), n.div(-7, rounding_mode="trunc"), 7 // n),
            *(n.clamp(-9, 9) // 0.1, n.float() % -6.283, 7.5 % n.float(), n.float() // 0),
        ),
    ),
    "types": (
        LARGE,
        lambda n: (
            *((n > 0) + (n < 4), n.round(), n.floor(), (n % 5).int().cumprod(1)),
            *((n % 5).mean(1, dtype=torch.float32), *(n % 2).sort(stable=True, descending=True)),
        ),
    ),
    "all axes": (LARGE.float(), lambda x: (x.amax(), x.argmin(keepdim=True), x.abs().mean(None))),
    "losses": (
        EDGES[2:8].view(2, 3),
        lambda x: (
            F.cross_entropy(x, x.argmax(1), label_smoothing=0.1),
            F.cross_entropy(x, x.softmax(1)),
        ),
    ),
    "windows": (
        torch.ones(8),
        lambda x: (x * torch.hamming_window(8), x + torch.hann_window(8, False)),
    ),
}


@pytest.mark.parametrize("name", CORRECTED)
def test_corrected_operators(name):
    x, function = CORRECTED[name]
    fast = torch.compile(function, backend="graphkiln", fullgraph=True)
    torch.testing.assert_close(fast(x), function(x), rtol=1e-5, atol=0, equal_nan=True)


def test_numbers_keep_the_digits_of_float64():
    def function(x):
        return x * 0.1, x.clamp(-0.1, 0.1), torch.full_like(x, 1e-60)

    check(compiled(function), function, torch.randn(9, dtype=torch.float64), rtol=1e-15, atol=0)


@pytest.mark.parametrize("function", [lambda x: x.t() + 1, lambda x: x.to(x.dtype)])
def test_operators_that_return_their_operand(function):
    check(compiled(function), function, torch.randn(3))


def test_random_numbers_are_drawn_anew():
    fast, x = compiled(lambda x: (torch.randn_like(x), torch.randn_like(x))), torch.ones(50)
    assert len({result.sum().item() for _ in range(2) for result in fast(x)}) == 4


def test_threads_share_a_model(loads):
    net, inputs = small(), torch.randn(40, 2, 8).unbind()
    fast = torch.no_grad(compiled(net))
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close([*pool.map(fast, inputs)], [*map(net, inputs)])
    assert len(loads) == 1


def test_precision(loads):
    net, x = nn.Linear(256, 256), torch.randn(64, 256)
    result = check(compiled(net, precision="8-bit", threads=1), net, x, atol=0.05, rtol=0)
    assert loads[0]().precision == "8-bit" and not torch.allclose(result, net(x), atol=1e-4)


def test_gradients_are_refused():
    net, x = small(), torch.randn(2, 8)
    fast = compiled(net)
    check(fast, net, x)
    with torch.enable_grad():
        with pytest.raises(graphkiln.UnsupportedError, match=r"gradients.*torch\.no_grad"):
            fast(x)
        net.requires_grad_(False)
        check(fast, net, x)
        with pytest.raises(graphkiln.UnsupportedError, match="gradients"):
            fast(x.requires_grad_())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"precison": "8-bit"}}, "no option 'precison'; there are device, "),
        ({"options": {"precision": 8}}, "precision must be"),
        ({"options": {"threads": 0}}, "threads must be"),
        ({"options": {"device": 3}}, "a device is named like"),
        ({"mode": "max-autotune"}, "leave it out"),
    ],
)
def test_wrong_options_are_named(arguments, message):
    with pytest.raises(graphkiln.InputError, match=message):
        torch.compile(lambda x: x + 1, backend="graphkiln", **arguments)(torch.ones(2))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.qr(x), r"linalg_qr.*test_torch_compile.py:\d+, has no form in"),
        (lambda x: (x.t() + 1).as_strided((2,), (1,)) * 2, "lies in memory"),
        (lambda x: F.avg_pool2d(x[None], 2, divisor_override=1), "divisor_override"),
        (lambda x: F.instance_norm(x[None], x[0] + 1, x[1] + 1), "running statistics"),
        (lambda x: x.scatter_reduce(0, (x > 0).long(), x, "mean"), 'reduce="mean"'),
        (lambda x: torch.special.erfcx(x), "no accurate form"),
        (lambda x: torch.multinomial(x[0].exp(), 3).sum(), "without replacement"),
        (lambda x: resized(x, scale_factor=1.1), "this scale_factor"),
        (lambda x: resized(x, scale_factor=0.7, antialias=True), "this scale_factor"),
        (lambda x: resized(x, size=2, antialias=True, align_corners=True), "align_corners"),
    ],
)
def test_what_cannot_be_translated_is_named_and_can_be_left_to_pytorch(function, message):
    x, kept = torch.randn(3, 3), torch.compiler.disable(function)
    with pytest.raises(graphkiln.UnsupportedError, match=message):
        compiled(function)(x)
    check(compiled(lambda x: kept(x * 2)), lambda x: function(x * 2), x)
    torch.compiler.reset()
    with torch._dynamo.config.patch(suppress_errors=True):
        check(compiled(function), function, x)
