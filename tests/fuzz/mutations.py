"""Changes to a model that leave it well formed, so that they get past the reader."""

import contextlib
import functools
import math
import random
import warnings

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnxruntime.capi import _pybind_state as runtime

SMALL = [0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64]
VAST = [2**16, 2**24, 2**31 - 1, 2**31, 2**32, 2**36, 2**40, 2**44, 2**62, 2**63 - 1]
INTEGERS = [*SMALL, -1, -1, -2, -3, -5, 255, 1000, *VAST, -(2**31), -(2**40), -(2**63)]
REALS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    3.0,
    1e-40,
    1e-9,
    1e9,
    3e38,
    -3e38,
    math.inf,
    -math.inf,
    math.nan,
]
TYPES = [code for code in TensorProto.DataType.values() if code]
COMMON_TYPES = [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.INT32]
STRAY_INTEGERS = [
    "axis",
    "captures",
    "ceil_mode",
    "channels_last",
    "group",
    "anchor_inputs",
    "tile",
]
STRAY_LISTS = ["axes", "dilations", "program", "kernel_shape", "weights_shape", "pads", "sizes"]
MOST_ELEMENTS = 20_000
DATA_FILE, DATA_BYTES = "data", 4096


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


@functools.cache
def _schemas():
    schemas = runtime.get_all_operator_schema() + onnx.defs.get_all_schemas()
    return {(schema.domain, schema.name): schema for schema in schemas}


class Mutator:
    def __init__(self, model, seed, donor=None):
        """`donor` is another model, which lends operators and attributes."""
        self.model, self.donor, self.random = model, donor or model, random.Random(seed)
        self.pick = self.random.choice

    def mutate(self):
        left = self.pick([1, 1, 1, 2, 2, 3, 5])
        for _ in range(30):
            left -= self.attempt(self.pick(MUTATIONS))
            if left == 0:
                break
        return self.model

    def attempt(self, mutation):
        """A mutation raises if the model has nothing that it suits."""
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            mutation(self)
            return True
        return False

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def place(self, items):
        return self.pick(range(len(items)))

    def graph(self):
        return self.pick([*_graphs(self.model.graph), *self.model.functions])

    def node(self):
        return self.pick(self.graph().node)

    def tensors(self):
        graphs = list(_graphs(self.model.graph))
        held = [a.t for g in graphs for n in g.node for a in n.attribute if a.HasField("t")]
        sparse = [t for g in graphs for s in g.sparse_initializer for t in (s.values, s.indices)]
        return [*(tensor for g in graphs for tensor in g.initializer), *held, *sparse]

    def name(self):
        made = self.node().output
        return self.pick(["", *made, *made, *(tensor.name for tensor in self.tensors())])

    def integer(self, near):
        if self.chance(0.3) and abs(near) < 2**61:
            return self.pick([near - 1, near + 1, -near, 2 * near, near // 2])
        return self.pick(INTEGERS)

    def edit(self, items, new):
        """Changes a list's items or its length. `new` makes an item from an old one, or from 0."""
        match self.pick(range(8)):
            case 0:
                items.insert(self.random.randint(0, len(items)), new(0))
            case 1:
                del items[self.place(items)]
            case 2:
                items[:] = [new(items[0])] * len(items)
            case 3 if self.chance(0.3):
                items[:] = list(items) * self.pick([0, 2, 9])
            case _:
                place = self.place(items)
                items[place] = new(items[place])

    def store(self, tensor, array):
        """Replaces a tensor's contents, and the declaration of any input that it stands for."""
        self.declare(tensor, numpy_helper.from_array(array, tensor.name))

    def declare(self, tensor, replacement):
        tensor.CopyFrom(replacement)
        for info in self.model.graph.input:
            if info.name == tensor.name:
                shape = self.pick([list(tensor.dims), [None] * len(tensor.dims), None])
                info.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, shape))

    def resize(self, tensor, shape):
        if 0 in shape:
            empty = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=shape)
            return self.declare(tensor, empty)
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError
        return self.store(tensor, np.resize(_array(tensor), shape))

    def cast(self, tensor, code):
        array = _array(tensor)
        if code == TensorProto.STRING:
            array = array.astype(str)
        self.store(tensor, array.astype(helper.tensor_dtype_to_np_dtype(code)))


def _array(tensor):
    if tensor.data_location or math.prod(max(size, 1) for size in tensor.dims) > 10 * MOST_ELEMENTS:
        raise ValueError
    return numpy_helper.to_array(tensor)


def attribute_value(m):
    attribute = m.pick(m.node().attribute)
    texts = [a.s for n in m.donor.graph.node for a in n.attribute] + [b"", b"\xff", b"a" * 99]
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = m.integer(attribute.i)
        case AttributeProto.FLOAT:
            attribute.f = m.pick(REALS)
        case AttributeProto.STRING:
            letters = bytearray(attribute.s)
            m.edit(letters, lambda _: m.pick(b"abijpL.,->()[]{}*+?|\\^19 " + attribute.s))
            attribute.s = m.pick([bytes(letters), m.pick(texts)])
        case AttributeProto.INTS:
            m.edit(attribute.ints, m.integer)
        case AttributeProto.FLOATS:
            m.edit(attribute.floats, lambda _: m.pick(REALS))
        case AttributeProto.STRINGS:
            m.edit(attribute.strings, lambda _: m.pick([*texts, *attribute.strings]))
        case _:
            raise TypeError


def new_attribute(m):
    node = m.node()
    name, declared = m.pick(sorted(_schemas()[node.domain, node.op_type].attributes.items()))
    integers = [m.pick(m.pick([SMALL, INTEGERS])) for _ in range(m.pick([1, 2, 2, 4]))]
    values = {"INT": integers[0], "INTS": integers, "FLOAT": m.pick(REALS), "FLOATS": REALS[:2]}
    node.attribute.append(helper.make_attribute(name, values[declared.type.name]))


def stray_attribute(m):
    """One that the operator lacks, but shared code or the node that replaces it may read."""
    integers = [m.pick(m.pick([SMALL, INTEGERS])) for _ in range(m.pick([2, 4, 4]))]
    name = m.pick(STRAY_INTEGERS + STRAY_LISTS)
    value = integers if name in STRAY_LISTS else m.pick([1, integers[0]])
    m.node().attribute.append(helper.make_attribute(name, value))


def swapped_attribute(m):
    node = m.node()
    name = node.attribute.pop(m.place(node.attribute)).name
    if m.chance(0.3):
        node.attribute.append(m.pick(m.pick(m.donor.graph.node).attribute))
        node.attribute[-1].name = name


def tensor_shape(m):
    tensor = m.pick(m.tensors())
    shape = list(tensor.dims)
    m.edit(shape, lambda _: m.pick(SMALL))
    m.resize(tensor, shape)


def all_shapes(m):
    """Changes equal sizes alike, which tends to keep a model valid. Empty tensors may be vast."""
    sizes = [size for tensor in m.tensors() for size in tensor.dims]
    changes = {m.pick(sizes): m.pick(SMALL)}
    if m.chance(0.4):
        changes = {m.pick(sizes): m.pick(VAST), m.pick(sizes): 0}
    for tensor in m.tensors():
        is_operand = tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1
        if changes.keys() & set(tensor.dims) and not (is_operand and m.chance(0.8)):
            with contextlib.suppress(ValueError):
                m.resize(tensor, [changes.get(size, size) for size in tensor.dims])


def vast_but_empty(m):
    tensor = m.pick(m.tensors())
    shape = list(tensor.dims)
    shape[m.place(shape)] = m.pick(VAST)
    shape[m.place(shape)] = 0
    m.resize(tensor, shape)


def vast_view(m):
    """Stretches an operand by Expand, which takes no memory."""
    tensor, graph = m.pick(m.model.graph.initializer), m.model.graph
    target, shape = list(tensor.dims), list(tensor.dims)
    axis = m.place(shape)
    target[axis], shape[axis] = m.pick([3, 1000, *VAST]), 1
    m.resize(tensor, shape)
    name = f"view{len(graph.node)}"
    for node in graph.node:
        node.input[:] = [name if x == tensor.name else x for x in node.input]
    graph.node.append(helper.make_node("Expand", [tensor.name, f"{name}_shape"], [name]))
    graph.initializer.append(numpy_helper.from_array(np.int64(target), f"{name}_shape"))


def tensor_values(m):
    # Short tensors are the likeliest to be sizes, axes and scales.
    tensor = min((m.pick(m.tensors()) for _ in range(2)), key=lambda t: math.prod(t.dims))
    array = _array(tensor).copy()
    where = slice(None) if m.chance(0.2) else m.place(array.flat)
    if array.dtype.hasobject:
        array.flat[where] = m.pick(["", " ", "é" * 50, "-1e999", "9" * 30, "\0"])
    else:
        is_integer = "int" in array.dtype.name
        number = m.integer(int(array.flat[0])) if is_integer else m.pick(REALS + VAST[:4])
        array.flat[where] = np.array(number).astype(array.dtype)
    m.store(tensor, array)


def types(m):
    chosen, code = m.pick(m.tensors()), m.pick(m.pick([TYPES, COMMON_TYPES]))
    alike = [tensor for tensor in m.tensors() if tensor.data_type == chosen.data_type]
    for tensor in alike if m.chance(0.6) else [chosen]:
        m.cast(tensor, code)


def tensor_header(m):
    """Leaves the bytes as they are."""
    tensor = m.pick(m.tensors())
    match m.pick(range(3)):
        case 0:
            tensor.data_type = m.pick([*TYPES, 0, 99, -1])
        case 1:
            m.edit(m.pick([tensor, *m.model.graph.sparse_initializer]).dims, m.integer)
        case _:
            m.random.shuffle(tensor.dims)


def external_data(m):
    tensor = m.pick(m.tensors())
    entries = {"location": DATA_FILE, "offset": "0", "length": str(len(tensor.raw_data))}
    entries |= {entry.key: entry.value for entry in tensor.external_data}
    key = m.pick(["offset", "offset", "offset", "length", "location"])
    numbers = [m.pick(INTEGERS), DATA_BYTES - len(tensor.raw_data) + m.pick([0, 1]), 2**64 - 1, ""]
    entries[key] = str(m.pick(["", ".", "missing"] if key == "location" else numbers))
    if m.chance(0.2):
        del entries[m.pick(list(entries))]
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    tensor.data_location = TensorProto.EXTERNAL


def declaration(m):
    graph = m.pick(list(_graphs(m.model.graph)))
    declared = m.pick([*graph.input, *graph.input, *graph.output]).type.tensor_type
    match m.pick(range(4)):
        case 0:
            declared.elem_type = m.pick([0, *TYPES])
        case 1:
            declared.ClearField("shape")
        case 2:
            m.pick(declared.shape.dim).dim_param = "free"
        case _:
            m.pick(declared.shape.dim).dim_value = m.pick(INTEGERS)


def constancy(m):
    """Makes inputs constants, which are folded and packed, or makes a constant an input."""
    graph = m.model.graph
    if m.chance(0.25):
        tensor = m.pick(graph.initializer)
        graph.input.add(name=tensor.name)
        m.declare(tensor, tensor)
    elif m.chance():
        del graph.input[m.place(graph.input)]
    else:
        del graph.input[m.pick([0, 1]) :]


def edges(m):
    node = m.node()
    if m.chance(0.8):
        m.edit(node.input, lambda _: m.pick([m.name(), *node.input[:1]]))
    else:
        m.edit(node.output, lambda _: m.pick(["", f"extra{m.random.getrandbits(16)}"]))
        m.model.graph.output.add(name=m.pick([name for name in node.output if name]))


def boundary(m):
    graph = m.pick(list(_graphs(m.model.graph)))
    values = m.pick([graph.input, graph.output, graph.output])
    if m.chance():
        values.add(name=m.name())
    else:
        del values[m.place(values)]


def operator(m):
    node, other = m.node(), m.pick(m.donor.graph.node)
    if m.chance():
        # The other model's operator reads this one's result.
        result = node.output[0]
        node = m.model.graph.node.add(output=[f"more{m.random.getrandbits(16)}"])
        node.input.extend([result, *(m.pick([result, m.name()]) for _ in other.input[1:])])
        m.model.graph.output.add(name=node.output[0])
    node.op_type, node.domain = other.op_type, other.domain
    node.attribute.extend(list(other.attribute))


def opset(m):
    m.pick(m.model.opset_import).version = m.pick([*range(1, 25), 0, -1, 2**40])


MUTATIONS = [
    *[attribute_value, tensor_values] * 5,
    *[tensor_shape, all_shapes, constancy] * 3,
    *[new_attribute, stray_attribute, types, edges, vast_but_empty, vast_view, operator] * 2,
    *[swapped_attribute, tensor_header, external_data, declaration, boundary, opset],
]


def mutant(seeds, number):
    """The same bytes for the same seeds and number."""
    model, donor = map(onnx.ModelProto.FromString, random.Random(number).choices(seeds, k=2))
    return Mutator(model, f"mutant {number}", donor).mutate().SerializeToString()
