#include "backends/device/weights.h"

#include <algorithm>

#include "backends/device/fusion.h"
#include "base/system/thread_pool.h"
#include "base/tensor/convert.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/quantized/matmul_nbits.h"
#include "ops/support/builder_helpers.h"
#include "optimizer/engine/options.h"

namespace graphkiln::device {
namespace {

using namespace helpers;

const NamedPass merging{"merge-products"};

Value* expand_nbits(Builder& b, const Match& m) {
  const Tensor& bytes = m["codes"]->constant();
  if (bytes.dtype != DType::UInt8 || (m["zeros"] != nullptr && !m["zeros"]->constant()) ||
      !b.node.output()->fact.shape) {
    return nullptr;  // without a shape, its rule may not have checked the sizes
  }
  const int64_t depth = b.attributes.get<int64_t>("K");
  const int64_t columns = b.attributes.get<int64_t>("N");
  const int64_t block = b.attributes.get<int64_t>("block_size");
  const int64_t bits = b.attributes.integer("bits", 4);
  const int64_t blocks = ceil_div(depth, block);
  const Tensor scales = converted(m["scales"]->constant(), DType::Float32);
  const Tensor zeros = unpack_zero_points(m["zeros"] != nullptr ? m["zeros"]->constant() : Tensor{},
                                          columns, blocks, bits);
  const Tensor weights = Tensor::empty(m["a"]->fact.dtype, {columns, depth});
  parallel_ranges(columns, 4 * depth, [&](int64_t begin, int64_t end) {
    std::vector<float> row(depth);
    for (int64_t n = begin; n < end; ++n) {
      unpack_codes(bytes.as<uint8_t>() + n * (blocks * block * bits / 8), bits, row);
      for (int64_t k = 0, i = n * blocks; k < depth; ++i) {
        const float zero = zeros ? zeros.as<float>()[i] : static_cast<float>(1 << (bits - 1));
        const float scale = scales.as<float>()[i];
        for (const int64_t stop = std::min(k + block, depth); k < stop; ++k)
          row[k] = (row[k] - zero) * scale;
      }
      convert(DType::Float32, row.data(), weights.dtype, weights.at(n * depth), depth);
    }
  });
  return b.op("MatMul", {m["a"], transpose(b, b.constant(weights), {1, 0})});
}

Value* expand_dequantized(Builder& b, const Match& m) {
  if (m["zeros"] != nullptr && !m["zeros"]->constant()) return nullptr;
  Inference rule(b.node);
  rule.run();
  return b.constant(evaluate(rule)[0]);
}

// The constant that a product's matrix is, or is the transpose of. Null if anything else reads it.
Value* own_weights(const Node& product) {
  Value* w = product.inputs[1];
  if (w->uses() == 1 && w->producer != nullptr && w->producer->type == "Transpose" &&
      w->producer->attributes.ints("perm", {1, 0}) == Ints{1, 0}) {
    w = w->producer->inputs[0];
  }
  return w->uses() == 1 && w->constant() && w->constant().rank() == 2 ? w : nullptr;
}

int64_t width_of(const Node& product) { return Builder::shape(product.inputs[1])[1].value(); }

bool can_merge(const Node& node) {
  if ((node.type != "MatMul" && node.type != kAddmm) || node.attributes.has(kReserved) ||
      node.output()->uses() == 0 || node.output()->exposures > 0 || !node.output()->fact.shape ||
      own_weights(node) == nullptr) {
    return false;
  }
  const Value* bias = node.input(2);
  return bias == nullptr || (bias->constant() && bias->constant().shape == Shape{width_of(node)});
}

bool merge_with_later(Graph& graph, Node& first) {
  if (!can_merge(first)) return false;
  Value* x = first.inputs[0];
  std::vector<Node*> products;
  std::ranges::copy_if(x->users, std::back_inserter(products), [&](const Node* user) {
    return user->type == first.type && user->inputs[0] == x && can_merge(*user);
  });
  if (products.size() < 2) return false;
  // A gate comes before what it scales, as SiluAndMul wants.
  std::ranges::stable_partition(products, [](const Node* product) {
    const Node& user = *product->output()->users[0];
    return user.type == kSwiglu && user.inputs[0] == product->output();
  });

  Builder b(graph, first);
  Values rows;
  Values biases;
  Ints widths;
  for (const Node* product : products) {
    Value* w = own_weights(*product);
    rows.push_back(w == product->inputs[1] ? transpose(b, w, {1, 0}) : w);
    biases.push_back(product->input(2));
    widths.push_back(width_of(*product));
  }
  Values inputs{x, transpose(b, concat(b, rows, 0), {1, 0})};
  if (first.type == kAddmm) inputs.push_back(concat(b, biases, 0));
  const Values parts = b.op("Split", {b.op(first.type, inputs), b.ints(widths)},
                            {{"axis", int64_t{-1}}}, products.size());
  for (size_t i = 0; i < products.size(); ++i) graph.replace_uses(products[i]->output(), parts[i]);
  return true;
}

}  // namespace

std::vector<Rule> weight_rules() {
  return {
      {"expand-weights", {"com.microsoft.MatMulNBits(a, $codes, $scales, zeros?)"}, expand_nbits},
      {"expand-weights", {"DequantizeLinear($codes, $scales, zeros?)"}, expand_dequantized}};
}

void merge_products(Graph& graph) {
  if (!is_enabled("fold-constants")) return;
  rewrite(graph, [&](Node& node) {
    return attempt(merging.name, graph, node, [&] { return merge_with_later(graph, node); });
  });
}

}  // namespace graphkiln::device
