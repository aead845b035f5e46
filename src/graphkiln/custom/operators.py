"""A declared operator, and what it tells the engine."""

import copy
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from graphkiln import _core
from graphkiln._base import convert
from graphkiln._base.names import name_of
from graphkiln._engine.options import CUSTOM_KERNELS, CustomKernels
from graphkiln.custom import eager
from graphkiln.custom.kernels import (
    Fact,
    Kernel,
    Operand,
    Operands,
    Plan,
    blaming,
    by_name,
    python_kernel,
)
from graphkiln.custom.schema import BUILT_IN, REQUIRED, WORKSPACE, Schema, parse
from graphkiln.custom.specs import MAX_RANK, Layout, Spec, Undecided, spec_of, unwrapped
from graphkiln.errors import Error, InputError, ModelError, ResourceError, UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_LAYOUTS: Mapping[str, Layout] = {}


class Operator:
    """An operator that models can use and Python can call. `define` makes one."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._names = [parameter.name for parameter in (*schema.arguments, *schema.fresh)]
        self._rule: Callable[[Operands], Any] | None = None
        self._kernels: tuple[Kernel, ...] = ()

    def shape_rule(self, function: Function) -> Function:
        """Sets the function that checks the arguments and returns a `Spec` for each fresh result.

        Like every function here, it is given those arguments that its parameters name.
        """
        if self.schema.domain == BUILT_IN:
            raise InputError(f"{self.schema.name} is built in, and so is its shape rule")
        self._set_rule(by_name(function, (argument.name for argument in self.schema.arguments)))
        return function

    def kernel(
        self,
        function: Callable[..., Any] | None = None,
        *,
        applies: Callable[..., object] = lambda: True,
        layouts: Callable[..., Mapping[str, Layout]] = lambda: _NO_LAYOUTS,
        workspace: Callable[..., int] = lambda: 0,
    ) -> Any:
        """Adds a kernel, as a decorator. The first that applies runs.

        `applies`, `layouts` and `workspace` see each tensor as a `Spec`. `layouts` gives a `Layout`
        by name for any tensor, and `workspace` the bytes in the kernel's parameter of that name.
        """

        def add(run: Function) -> Function:
            questions = (by_name(f, self._names) for f in (applies, layouts, workspace))
            call = by_name(run, [*self._names, WORKSPACE], (x.name for x in self.schema.fresh))
            self._add(python_kernel(name_of(run), call, *questions))
            return run

        return add if function is None else add(function)

    def remove(self) -> None:
        """Takes the operator, or the kernels for a built-in one, from models loaded afterwards."""
        if self._is_current():
            del CUSTOM_KERNELS[self.schema.node_type]
            _core.withdraw_operator(self.schema.node_type)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs on arrays or DLPack tensors. An in-place return is the very object given."""
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{self.schema.name}: {error}") from None
        bound.apply_defaults()
        try:
            return eager.call(self.schema, self._plan, bound.arguments)
        except ModelError as error:
            raise InputError(f"{self.schema.name}: {error}") from error.__cause__
        except MemoryError as error:
            raise ResourceError(f"{self.schema.name}: {error}") from None

    @property
    def __signature__(self) -> inspect.Signature:
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(
                    x.name,
                    kinds[x.keyword_only],
                    default=inspect.Parameter.empty if x.default is REQUIRED else x.default,
                )
                for x in self.schema.arguments
            ]
        )

    def __repr__(self) -> str:
        return f"<graphkiln.custom.Operator {self.schema.text}>"

    def _is_current(self) -> bool:
        entry = CUSTOM_KERNELS.get(self.schema.node_type)
        return entry is not None and entry.owner is self

    def _set_rule(self, rule: Callable[[Operands], Any]) -> None:
        self._rule = rule
        if self._is_current():
            self._publish()

    def _add(self, kernel: Kernel) -> None:
        self._kernels += (kernel,)
        if self._is_current():
            self._publish()

    def _publish(self) -> None:
        """A model keeps the operator as it is when the model loads."""
        frozen, built_in = copy.copy(self), self.schema.domain == BUILT_IN
        if not built_in:
            _core.declare_operator(self.schema.node_type, frozen._infer)
        claims = frozen._claims if built_in else None
        entry = CustomKernels(self, self._rule, frozen._plan, claims)
        CUSTOM_KERNELS[self.schema.node_type] = entry

    def _attributes(self, given: Mapping[str, Any]) -> Operands:
        declared = {parameter.name: parameter for parameter in self.schema.attributes}
        for name in given.keys() - declared.keys():
            raise ModelError(f"its schema has no attribute {name!r}")
        values = {}
        for name, parameter in declared.items():
            value = given.get(name, parameter.default)
            if value is REQUIRED and not parameter.optional:
                raise ModelError(f"its attribute {name!r} is missing")
            try:
                values[name] = parameter.convert(None if value is REQUIRED else value)
            except ValueError as error:
                raise ModelError(str(error)) from None
        return values

    def _inputs(self, facts: Sequence[Fact]) -> dict[str, Fact]:
        declared = self.schema.inputs
        if len(facts) > len(declared):
            raise ModelError(f"it has {len(facts)} inputs, but takes {len(declared)}")
        inputs = dict(
            zip((x.name for x in declared), [*facts, *[None] * len(declared)], strict=False)
        )
        for parameter in declared:
            fact = inputs[parameter.name]
            if fact is None and not parameter.optional:
                raise ModelError(f"its input {parameter.name!r} is missing")
            if fact is not None and fact[0] is not None and fact[0].hasobject:
                raise ModelError(f"its input {parameter.name!r} cannot hold strings")
        return inputs

    def _arguments(self, facts: Sequence[Fact], attributes: Mapping[str, Any]) -> Operands:
        values = self._attributes(attributes)
        return values | {name: x and spec_of(*x) for name, x in self._inputs(facts).items()}

    def _results(self, arguments: Operands) -> dict[str, Fact]:
        names = [result.name for result in self.schema.fresh]
        if self._rule is None:
            if names:
                raise UnsupportedError(f"{self.schema.node_type} has no shape rule")
            return {}
        with blaming("its shape rule"):
            given = self._rule(arguments)
            specs = [given] if isinstance(given, Spec) else list(given or ())
            if len(specs) != len(names) or not all(isinstance(spec, Spec) for spec in specs):
                raise ValueError(f"it must return a Spec for each of [{', '.join(names)}]")
            return dict(zip(names, map(_fact_of, specs), strict=True))

    def _infer(self, facts: Sequence[Fact], attributes: Mapping[str, Any]) -> list[Fact]:
        """The shape rule as the core calls it, on free sizes at load and on numbers in a run."""
        known = self._inputs(facts)
        try:
            known |= self._results(self._arguments(facts, attributes))
        except Undecided:
            known |= {result.name: (None, None) for result in self.schema.fresh}
        return [known[output.name] for output in self.schema.outputs]

    def _specs(
        self, facts: Sequence[Fact], attributes: Mapping[str, Any], results: Sequence[Fact]
    ) -> Operands | None:
        """None for a built-in node that the schema does not describe in full."""
        if self.schema.domain != BUILT_IN:
            # The node may leave out results that the kernel still writes.
            arguments, results = self._arguments(facts, attributes), self._infer(facts, attributes)
        else:
            try:
                arguments = self._arguments(facts, attributes)
            except ModelError:
                return None
        if len(results) != len(self.schema.outputs):
            return None
        pairs = zip(self.schema.outputs, results, strict=True)
        return arguments | {output.name: fact and spec_of(*fact) for output, fact in pairs}

    def _choose(self, specs: Operands | None) -> Kernel | None:
        for kernel in self._kernels if specs is not None else ():
            with blaming(f"kernel {kernel.name}", Error):
                if kernel.applies(specs or {}):
                    return kernel
        return None

    def _claims(self, node: _core.Node) -> bool:
        """Whether one of the kernels may apply to a built-in node, which then must not be fused."""
        inputs, outputs = (
            [None if value is None else (value.dtype, value.shape) for value in values]
            for values in (node.inputs, node.outputs)
        )
        try:
            return self._choose(self._specs(inputs, node.attributes, outputs)) is not None
        except Undecided:
            return True

    def _plan(
        self, facts: Sequence[Fact], attributes: Mapping[str, Any], results: Sequence[Fact]
    ) -> Plan | None:
        """How to run on these shapes. None leaves a built-in node to the engine."""
        specs = self._specs(facts, attributes, results)
        kernel = self._choose(specs)
        if specs is None or kernel is None:
            if self.schema.domain == BUILT_IN:
                return None
            shown = ", ".join(f"{fact[0]} {fact[1]}" for fact in facts if fact)
            raise UnsupportedError(f"no kernel of {self.schema.node_type} applies to {shown}")
        inputs = {x.name: index for index, x in enumerate(self.schema.inputs) if specs[x.name]}
        outputs = {x.name: index for index, x in enumerate(self.schema.outputs)}
        names = [*(name for name in inputs if name not in outputs), *outputs]
        with blaming(f"kernel {kernel.name}", Error):
            layouts, workspace = kernel.needs(specs)
            if not isinstance(layouts, Mapping) or not all(
                isinstance(layout, Layout) for layout in layouts.values()
            ):
                raise ValueError(f"its layouts must be a dict of Layouts, not {layouts!r}")
            for name in layouts.keys() - {
                x.name for x in (*self.schema.inputs, *self.schema.fresh)
            }:
                raise ValueError(f"it has a layout for {name!r}, which is none of its tensors")
            if not 0 <= (workspace := operator.index(workspace)) < 2**56:
                raise ValueError(f"it asks for a workspace of {workspace} bytes")
            operands = [
                Operand(
                    inputs.get(name),
                    outputs.get(name),
                    specs[name].dtype,
                    specs[name].shape,
                    *layouts.get(name, Layout()).settled(specs[name].shape),
                )
                for name in names
            ]
        strides = {name: operand.strides for name, operand in zip(names, operands, strict=True)}
        specs[WORKSPACE] = np.empty(0, np.uint8)
        run = kernel.prepare(specs, strides, workspace, names + [WORKSPACE] * (workspace > 0))
        return Plan(kernel.name, operands, workspace, run)


def _fact_of(spec: Spec) -> Fact:
    dtype = np.dtype(spec.dtype)
    shape = tuple(
        size if isinstance(size, _core.Dim) else operator.index(size)
        for size in map(unwrapped, spec.shape)
    )
    fits = len(shape) <= MAX_RANK and all(0 <= n < 2**63 for n in shape if isinstance(n, int))
    if not (fits and convert.is_plain(dtype)):
        raise ValueError(f"a result cannot have type {dtype} and shape {shape}")
    return dtype, shape


def define(schema: str) -> Operator:
    """Declares an operator for all models loaded from now on, in place of any of the same name.

    `domain::name(...)` is the node `name` in that ONNX domain, "custom" by default. `onnx::Conv`
    and the like declare how your kernels see a built-in operator.
    """
    return declare(Operator(parse(schema)))


def declare(new: Operator) -> Operator:
    schema = new.schema
    form = {name: form for name, _, form in _core.operators()}.get(schema.node_type)
    if schema.domain != BUILT_IN and form is not None:
        raise InputError(f"{schema.node_type} is built in, so it cannot be declared again")
    if schema.domain == BUILT_IN and form != "kernel":
        reason = f"is a {form}" if form else "is not a built-in operator"
        raise InputError(f"{schema.name} {reason}, so it takes no kernel; a rule can replace it")
    new._publish()
    return new
