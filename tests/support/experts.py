"""Random mixtures of experts, as one MoE or QMoE node."""

import numpy as np
from harness import codes, normal, single


def mixture(tokens, hidden, width, experts=4, *, bits=None, block=None, zeros=False, bias=True,
            fc3=False, router_weights=None, dtype=np.float32, constant=True,
            **options):  # fmt: skip
    """A model and its feeds. `tokens` is a shape, and `bits` makes it a QMoE."""

    def projection(columns, depth, seed):
        offsets = dtype(normal(experts, columns, seed=seed)) if bias else None
        if bits is None:
            return [dtype(normal(experts, columns, depth, seed=seed) / depth**0.5), offsets], None
        shape = (experts, columns, -(-depth // block)) if block else (experts, columns)
        scales = dtype(normal(*shape, seed=seed + 3) * 3 / 2**bits / depth**0.5)
        points = codes(np.uint8, *shape[:-1], -(-shape[-1] * bits // 8), seed=seed + 6)
        weights = codes(np.uint8, experts, columns, depth * bits // 8, seed=seed)
        return [weights, scales, offsets], points if zeros else None

    sizes = [(width * (2 if options.get("swiglu_fusion") else 1), hidden), (hidden, width)]
    parts = [projection(*size, seed) for seed, size in enumerate(sizes)]
    parts.append(projection(width, hidden, 2) if fc3 else ([None] * len(parts[0][0]), None))
    inputs = [dtype(normal(*tokens, hidden)), dtype(normal(int(np.prod(tokens)), experts, seed=9))]
    inputs += [x for operands, _ in parts for x in operands]
    if bits is not None:
        inputs += [*(points for _, points in parts), router_weights]
        options |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    fixed = [i for i, x in enumerate(inputs[:14]) if i > 1 and x is not None and constant]
    name = "com.microsoft.MoE" if bits is None else "com.microsoft.QMoE"
    return single(name, *inputs, constant=fixed, **options)
