#include "optimizer/fusion/attention.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "ops/attention/dot_product.h"
#include "ops/core/op.h"
#include "ops/support/axes.h"
#include "optimizer/engine/rule.h"

namespace graphkiln {
namespace {

using namespace helpers;

constexpr int kMostViews = 8;

std::vector<std::string> spellings() {
  std::vector<std::string> patterns;
  for (const char* scaled :
       {"Mul(MatMul(q, k), #times)", "Div(MatMul(q, k), #over)", "MatMul(q, k)"}) {
    for (const std::string& scores :
         {cat("Mul(Tanh(Div(", scaled, ", #under)), #cap)"), cat(scaled)}) {
      for (const std::string& masked : {cat("Add(", scores, ", mask)"), scores}) {
        const std::string weights = cat("weights:Softmax(", masked, ")");
        patterns.push_back(cat("MatMul(", weights, ", v)"));
        patterns.push_back(cat("MatMul(guard:Where(IsNaN(", weights, "), 0, weights), v)"));
      }
    }
  }
  return patterns;
}

const Pattern kScaled("Mul(x, #factor)"), kExpanded("Reshape(repeated:Expand(x, target), shape)"),
    kTiled("Reshape(repeated:Tile(x, target), shape)"),
    kTriangle("Where(Equal(lower:Trilu(ones), 0), #hidden, #seen)"),
    kFilled("Expand(#fill, shape)");

// Moves a constant factor of an operand into `scale`.
Value* unscaled(Value* operand, double& scale) {
  kScaled.match(operand, [&](const Match& m) {
    if (Builder::shape(m["x"]).size() != Builder::shape(operand).size()) return false;
    scale *= m.number("factor");
    operand = m["x"];
    return true;
  });
  return operand;
}

// The same view of the 16-bit tensor that `x` widens, or else `x`. A cache is read in its own type.
Value* narrow(Builder& b, Value* x, int views = kMostViews) {
  const Node* node = x->producer;
  if (node == nullptr || node->attributes.has(kReserved)) return x;
  if (node->type == "Cast") {
    const DType from = node->inputs[0]->fact.dtype;
    return from == DType::Float16 || from == DType::BFloat16 ? node->inputs[0] : x;
  }
  if (views == 0 || node->op->view == nullptr || node->outputs.size() > 1) return x;
  Values inputs = node->inputs;
  inputs[0] = narrow(b, inputs[0], views - 1);
  return inputs == node->inputs ? x : b.op(node->type, std::move(inputs), node->attributes);
}

// The keys that `x` is the transpose of.
Value* untransposed(Builder& b, Value* x) {
  Ints axes(rank_of(x));
  std::iota(axes.begin(), axes.end(), 0);
  if (const Node* node = x->producer; node != nullptr && node->type == "Transpose") {
    axes = permutation_of(node->attributes, axes.size());
    x = node->inputs[0];
  }
  std::swap(axes.back(), axes[axes.size() - 2]);
  return std::ranges::is_sorted(axes) && x->fact.shape ? x : transpose(b, x, axes);
}

// A repeat of [batch, heads, 1, length, width] along its third axis, by a constant factor.
bool repeats_heads(const Match& m) {
  const auto &source = m["x"]->fact.shape, &shape = m["repeated"]->fact.shape;
  return source && shape && shape->size() == 5 && (source->size() < 3 || source->end()[-3] == 1) &&
         (*shape)[1].is_constant() && (*shape)[2].is_constant() && (*shape)[4].is_constant() &&
         (*shape)[4] != 0;
}

// The repeat, if the Reshape that gives `joined` only joins its heads, as in transformers'
// spelling. Only in an empty batch may the length differ from that of `joined`, and Attention
// ignores it there.
Value* joined_by_sizes(Builder& b, const Match& m, const Dims& joined) {
  const auto& target = m["target"]->fact.elements;
  const Dims& shape = Builder::shape(m["repeated"]);
  const Dim heads = shape[1] * shape[2];
  if (!target || target->size() != 5 || joined[0] != (*target)[0] || joined[1] != heads ||
      !joined[2].equals_unless_zero((*target)[3]) || joined[3] != shape[4]) {
    return nullptr;
  }
  if (shape[0] == joined[0] || joined[2].is_positive()) return m["repeated"];
  // With no keys, the Reshape can also change the size of the batch.
  Value* sizes = m["target"];
  if ((*target)[1] * (*target)[2] != heads || (*target)[4] != shape[4]) {
    const Ints fixed{0, shape[1].value(), shape[2].value(), 0, shape[4].value()};
    sizes = b.op("Max", {sizes, b.ints(fixed)});
  }
  return b.op("Reshape", {m["repeated"], sizes}, {{"allowzero", int64_t{1}}});
}

// Keys or values as they were before each head was repeated for a group of `q`'s, or null.
Value* unrepeated(Builder& b, Value* operand, const Value* q) {
  Value* result = nullptr;
  const auto accept = [&](const Match& m) {
    if (!repeats_heads(m) || rank_of(operand) != 4) return false;
    const Dims& shape = Builder::shape(m["repeated"]);
    const Dim heads = shape[1] * shape[2];
    if (heads.value() <= 1) return false;
    // As in repeat_interleave. An empty tensor would get no heads, which these queries cannot meet.
    if (m["shape"]->fact.elements == Dims{shape[0], -1, shape[3], shape[4]} &&
        Builder::shape(q)[1] == heads) {
      result = m["repeated"];
    } else if (m.node("repeated").type == "Expand") {
      result = joined_by_sizes(b, m, Builder::shape(operand));
    }
    if (result == nullptr) return false;
    // Unlike an Expand, a Tile is no view.
    if (m.node("repeated").type == "Tile") {
      const Ints only_heads{1, 1, shape[2].value(), 1, 1};
      if (m["target"]->fact.elements != to_dims(only_heads)) return false;
      result = b.op("Expand", {m["x"], m["target"]});
    }
    return true;
  };
  return kExpanded.match(operand, accept) || kTiled.match(operand, accept) ? result : nullptr;
}

// Takes the repeats out of both `k` and `v`, or leaves all as it is.
bool share_heads(Builder& b, Value*& q, Value*& k, Value*& v, const Value* mask) {
  if (rank_of(q) != 4 || (mask != nullptr && rank_of(mask) > 4)) return false;
  Value* keys = unrepeated(b, k, q);
  Value* values = unrepeated(b, v, q);
  if (keys == nullptr || values == nullptr) return false;
  const Dims &shape = Builder::shape(keys), &other = Builder::shape(values);
  if (shape[1] != other[1] || shape[2] != other[2]) return false;
  // A query with one head is broadcast to all.
  const Dim heads = shape[1] * shape[2];
  if (Builder::shape(q)[1] != heads) q = b.op("Expand", {q, b.ints({1, heads.value(), 1, 1})});
  k = b.op("Squeeze", {slice(b, keys, 2, 0, 1), b.ints({2})});
  v = b.op("Squeeze", {slice(b, values, 2, 0, 1), b.ints({2})});
  return true;
}

// Whether the mask is that of PyTorch's `is_causal`, which would take memory for every score.
bool is_causal(Value* mask, const Value* q, const Value* k) {
  const auto sizes = Dims{Builder::shape(q).end()[-2], Builder::shape(k).end()[-2]};
  return kTriangle.match(mask, [&](const Match& m) {
    return mask->fact.shape == sizes && !m.node("lower").attributes.flag("upper", true) &&
           m.number("hidden") <= -FLT_MAX && m.number("seen") == 0 &&
           kFilled.match(m["ones"], [](const Match& ones) { return ones.number("fill") == 1; });
  });
}

Value* fuse(Builder& b, const Match& m) {
  if (!m.has_ranks() || !m.is_closed()) return nullptr;
  for (const Value* operand : {m["q"], m["k"], m["v"]}) {
    if (operand->fact.dtype != DType::Float32 || rank_of(operand) < 2) return nullptr;
  }
  const size_t rank = rank_of(m["weights"]);
  if (normalize_axis(m.node("weights").attributes.integer("axis", -1), rank) + 1 != rank)
    return nullptr;
  heads::Options options{.bias = m["mask"], .zero_for_nan = m["guard"] != nullptr};
  double scale = m["times"] != nullptr  ? m.number("times")
                 : m["over"] != nullptr ? 1 / m.number("over")
                                        : 1;
  if (m["cap"] != nullptr) {
    options.softcap = static_cast<float>(m.number("cap"));
    if (!(options.softcap > 0) || !std::isnormal(options.softcap)) return nullptr;
    scale *= options.softcap / m.number("under");
  }
  Value* q = unscaled(m["q"], scale);
  Value* k = narrow(b, unscaled(untransposed(b, unscaled(m["k"], scale)), scale));
  Value* v = narrow(b, m["v"]);
  options.scale = static_cast<float>(scale);
  if (!std::isnormal(*options.scale) || !k->fact.shape || !v->fact.shape) return nullptr;
  options.grouped = share_heads(b, q, k, v, options.bias);
  if (options.bias != nullptr && is_causal(options.bias, q, k)) {
    options.bias = nullptr;
    options.right_window = 0;
  }
  return heads::attend(b, q, k, v, options).output;
}

// Never destroyed: other threads may still be loading at exit.
const RuleSet& kRules = *[] {
  auto* rules = new RuleSet;
  rules->add({{"attention", spellings(), fuse}});
  return rules;
}();

}  // namespace

void fuse_attention(Graph& graph) {
  rewrite(graph, [&](Node& node) { return kRules.apply(graph, node); });
}

}  // namespace graphkiln
