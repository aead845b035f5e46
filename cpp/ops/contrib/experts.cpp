// Mixtures of experts: MoE, and QMoE with quantized weights. They stay whole, since the standard
// has no product that picks among quantized matrices.

#include "ops/contrib/experts.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "base/tensor/convert.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/quantized/matmul_nbits.h"
#include "ops/support/choice.h"
#include "ops/support/operands.h"

namespace graphkiln {
namespace {

using Activation = Experts::Activation;
using Projection = Experts::Projection;

int64_t bits_of(const Attributes& attributes, std::string_view name) {
  const int64_t bits = attributes.integer(name, attributes.integer("expert_weight_bits", 4));
  if (bits != 2 && bits != 4 && bits != 8)
    unsupported("weights of ", bits, " bits are not supported");
  return bits;
}

void check_projection(Inference& rule, const Experts& e, const Projection& p, const Dim& experts,
                      const Dim& columns, const Dim& depth) {
  require(rule.has(p.weights), "its weights at input ", p.weights, " are missing");
  require(!differ(depth / p.per_element() * p.per_element(), depth), "a row of ", depth,
          " weights does not fill whole bytes");
  expect_shape(rule, p.weights, {experts, columns, depth / p.per_element()});
  expect_shape(rule, p.bias, {experts, columns});
  rule.expect_same_types(0, p.bias);
  if (p.bits == 0) return rule.expect_same_types(0, p.weights);

  for (const size_t input : {p.weights, p.zeros}) {
    require(!rule.has(input) || rule.dtype(input) == DType::UInt8, "its input ", input,
            " must be uint8");
  }
  require(rule.has(p.scales), "its scales at input ", p.scales, " are missing");
  rule.expect(p.scales, Floats);
  Dims shape{experts, columns};
  if (rule.rank(p.scales) == 3) {
    check_block_size(e.block);
    shape.push_back(ceil_div(depth, e.block));
  }
  expect_shape(rule, p.scales, shape);
  shape.back() = ceil_div(shape.back(), p.per_element());
  expect_shape(rule, p.zeros, shape);
}

void infer_experts(Inference& rule) {
  const Experts e(rule.node);
  rule.out().shape = rule.in(0).shape;
  require(rule.has(e.down.weights), "its weights at input ", e.down.weights, " are missing");
  const Dims& down = rule.shape(e.down.weights, 3);
  const Dim& experts = down[0];
  const Dim& hidden = down[1];
  const Dim width = down[2] * e.down.per_element();
  require(!experts.is_constant() || e.routing.k <= experts.value(), "it cannot choose ",
          e.routing.k, " of ", experts, " experts");
  check_projection(rule, e, e.down, experts, hidden, width);
  check_projection(rule, e, e.gate, experts, e.fusion != 0 ? width * 2 : width, hidden);
  if (e.has_up && e.fusion == 0) check_projection(rule, e, e.up, experts, width, hidden);

  const Dims& x = rule.shape(0);
  require((x.size() == 2 || x.size() == 3) && !differ(x.back(), hidden), "its input has shape ", x,
          ", but needs tokens of size ", hidden, " in 2 or 3 axes");
  for (const size_t input : {size_t{1}, e.router_weights}) {
    rule.expect_same_types(0, input);
    expect_shape(rule, input, {product(std::span(x).first(x.size() - 1)), experts});
  }
}

// One expert's part of an input, if the node has that.
Tensor part_of(const Call& call, size_t input, int64_t expert) {
  if (!call.has(input)) return {};
  const Tensor& all = call.in(input);
  Shape shape = all.shape;
  shape[0] = 1;
  return {all.dtype, shape, all.at(expert * count_of(shape))};
}

Tensor as_floats(const Tensor& x) { return x ? converted(x, DType::Float32) : x; }

// Rows times one expert's weights, of which only one column at a time is ever dequantized.
Tensor project(const Call& call, const Experts& e, const Projection& p, int64_t expert,
               const Tensor& x) {
  const Tensor codes = part_of(call, p.weights, expert);
  const Tensor floats = p.bits == 0 ? as_floats(codes) : Tensor{};
  const Tensor bias = as_floats(part_of(call, p.bias, expert));
  const Tensor scales = as_floats(part_of(call, p.scales, expert));
  const Tensor zeros = expert_zero_points(part_of(call, p.zeros, expert), scales.shape, p.bits);
  const int64_t rows = x.shape[0];
  const int64_t depth = x.shape[1];
  const int64_t columns = codes.shape[1];
  const int64_t blocks = scales.rank() == 3 ? scales.shape[2] : 1;
  const int64_t block = scales.rank() == 3 ? e.block : depth;
  const auto load = [&](int64_t n, std::span<float> column) {
    if (floats) return void(std::copy_n(floats.as<float>() + n * depth, depth, column.begin()));
    unpack_codes(codes.as<uint8_t>() + n * codes.shape[2], p.bits, column);
    cancellable_for(depth, [&](int64_t k) {
      const int64_t i = n * blocks + k / block;
      column[k] -= zeros ? zeros.as<float>()[i] : static_cast<float>(1 << (p.bits - 1));
      column[k] *= scales.as<float>()[i];
    });
  };
  Tensor y = Tensor::empty(DType::Float32, {rows, columns});
  parallel_ranges(columns, work_of({rows + 4, depth}), [&](int64_t begin, int64_t end) {
    std::vector<float> column(depth);
    for (int64_t n = begin; n < end; ++n) {
      load(n, column);
      const double start = bias ? bias.as<float>()[n] : 0;
      cancellable_for(rows, [&](int64_t m) {
        check_cancelled_before(depth);
        y.as<float>()[m * columns + n] = static_cast<float>(
            std::inner_product(column.begin(), column.end(), x.as<float>() + m * depth, start));
      });
    }
  });
  return y;
}

float activate(const Experts& e, float x, float up) {
  switch (e.activation) {
    case Activation::Relu: return std::max(x, 0.0F) * up;
    case Activation::Relu2: return std::max(x, 0.0F) * std::max(x, 0.0F) * up;
    case Activation::Gelu:
    case Activation::GeGLU:
      return x / 2 * (1 + std::tanh(0.79788456F * (x + 0.044715F * x * x * x))) * up;
    case Activation::Silu: return x / (1 + std::exp(-x)) * up;
    case Activation::SwiGLU:
      x = std::min(x, e.limit);
      return x / (1 + std::exp(-e.alpha * x)) * (std::clamp(up, -e.limit, e.limit) + e.beta);
    default: return x * up;
  }
}

Tensor run_expert(const Call& call, const Experts& e, int64_t expert, const Tensor& x) {
  const Tensor gate = project(call, e, e.gate, expert, x);
  const Tensor up = e.has_up && e.fusion == 0 ? project(call, e, e.up, expert, x) : gate;
  const int64_t width = gate.shape[1] / (e.fusion != 0 ? 2 : 1);
  const Tensor hidden = Tensor::empty(DType::Float32, {x.shape[0], width});
  cancellable_for(hidden.count(), [&](int64_t i) {
    const auto pick = [&](const Tensor& from, Experts::Columns columns) {
      return from.as<float>()[i / width * from.shape[1] + columns.first + i % width * columns.step];
    };
    hidden.as<float>()[i] =
        activate(e, pick(gate, e.gate_columns()), e.has_up ? pick(up, e.up_columns(width)) : 1);
  });
  return project(call, e, e.down, expert, hidden);
}

// Each expert runs once, on all the tokens that chose it.
void mix_experts(Call& call) {
  const Experts e(call.node);
  const Tensor x = as_floats(call.in(0));
  const Tensor scores = as_floats(call.in(1));
  const Tensor weights =
      call.has(e.router_weights) ? as_floats(call.in(e.router_weights)) : Tensor{};
  const int64_t tokens = scores.shape[0];
  const int64_t size = x.shape.back();
  const int64_t k = e.routing.k;
  const Tensor chosen = Tensor::empty(DType::Int64, {tokens, k});
  const Tensor shares = Tensor::empty(DType::Float32, {tokens, k});
  e.routing.choose(tokens, scores.shape[1], scores.as<float>(), static_cast<float*>(weights.data),
                   chosen.as<int64_t>(), shares.as<float>());
  std::map<int64_t, Ints> places_by_expert;
  cancellable_for(tokens * k,
                  [&](int64_t i) { places_by_expert[chosen.as<int64_t>()[i]].push_back(i); });

  const Tensor y = Tensor::zeros(DType::Float32, x.shape);
  for (const auto& entry : places_by_expert) {
    check_cancelled();
    const Ints& places = entry.second;
    const Tensor rows = Tensor::empty(DType::Float32, {std::ssize(places), size});
    cancellable_for(std::ssize(places), [&](int64_t i) {
      std::copy_n(x.as<float>() + places[i] / k * size, size, rows.as<float>() + i * size);
    });
    const Tensor results = run_expert(call, e, entry.first, rows);
    cancellable_for(results.count(), [&](int64_t i) {
      const int64_t place = places[i / size];
      y.as<float>()[place / k * size + i % size] +=
          shares.as<float>()[place] * results.as<float>()[i];
    });
  }
  convert(y, call.out());
}

const Operators registered{
    {.name = "com.microsoft.MoE",
     .inputs = {3, 8},
     .types = Floats,
     .infer = infer_experts,
     .kernel = mix_experts},
    {.name = "com.microsoft.QMoE",
     .inputs = {3, 21},
     .types = Floats,
     .infer = infer_experts,
     .kernel = mix_experts},
};

}  // namespace

void Routing::choose(int64_t tokens, int64_t experts, const float* scores, const float* weights,
                     int64_t* chosen, float* shares) const {
  parallel_ranges(tokens, 16 * experts, [&](int64_t begin, int64_t end) {
    Ints order(experts);
    for (int64_t token = begin; token < end; ++token) {
      const float* row = scores + token * experts;
      // A NaN goes first, so that it shows. Of equals, ONNX Runtime takes the last.
      const auto rank = [&](int64_t i) {
        return std::pair(std::isnan(row[i]) ? INFINITY : row[i], i);
      };
      std::iota(order.begin(), order.end(), 0);
      std::ranges::partial_sort(order, order.begin() + k, std::greater(), rank);
      const auto share = [&](int64_t i) {
        return weights != nullptr ? weights[token * experts + i] : std::exp(row[i] - row[order[0]]);
      };
      float sum = 0;
      const int64_t summed = normalizes ? k : weights != nullptr ? 0 : experts;
      for (int64_t i = 0; i < summed; ++i) sum += share(order[i]);
      for (int64_t i = 0; i < k; ++i) {
        chosen[token * k + i] = order[i];
        shares[token * k + i] = share(order[i]) / (sum != 0 ? sum : 1);
      }
    }
  });
}

Experts::Experts(const Node& node)
    : routing{node.attributes.integer("k", 1), node.attributes.flag("normalize_routing_weights")},
      activation(
          choice<Activation>(node.attributes, "activation_type",
                             {"relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu"})),
      alpha(node.attributes.real("activation_alpha", 1)),
      beta(node.attributes.real("activation_beta", 0)),
      limit(node.attributes.real("swiglu_limit", INFINITY)),
      gate{2, 3},
      up{6, 7},
      down{4, 5} {
  const Attributes& attributes = node.attributes;
  for (const char* name : {"use_sparse_mixer", "swiglu_limit_after_activation"}) {
    if (attributes.flag(name)) unsupported("its attribute ", name, " is not supported");
  }
  if (node.type == "com.microsoft.QMoE") {
    if (const auto kind = attributes.text("quant_type", "int"); kind != "int")
      unsupported("its quant_type ", quote(kind), " is not supported");
    if (attributes.integer("weights_prepacked", -1) == 1)
      unsupported("its attribute weights_prepacked is not supported");
    gate = {2, 4, 3, 11, bits_of(attributes, "fc1_expert_weight_bits")};
    down = {5, 7, 6, 12, bits_of(attributes, "fc2_expert_weight_bits")};
    up = {8, 10, 9, 13, bits_of(attributes, "fc3_expert_weight_bits")};
    block = attributes.integer("block_size", 0);
    router_weights = 14;
    // ONNX Runtime's QMoE on a CPU takes the softmax of the chosen scores, whatever the flag says.
    routing.normalizes |= node.input(router_weights) == nullptr;
  }
  require(routing.k > 0, "it cannot choose ", routing.k, " experts");
  require(limit >= 0, "its swiglu_limit must not be negative");
  has_up = node.input(up.weights) != nullptr;
  if (activation != Activation::SwiGLU && activation != Activation::GeGLU) return;
  fusion = attributes.integer("swiglu_fusion", 0);
  require(has_up ? fusion == 0 : fusion == 1 || fusion == 2,
          "its activation needs either fc3_experts_weights, or swiglu_fusion = 1 or 2");
  has_up = true;
  if (fusion != 0) up = gate;
}

// They are packed along the scales' last axis.
Tensor expert_zero_points(const Tensor& zeros, const Shape& scales, int64_t bits) {
  if (!zeros) return {};
  return unpack_zero_points(zeros, AxisSplit(scales, scales.size() - 1).outer, scales.back(), bits);
}

}  // namespace graphkiln
