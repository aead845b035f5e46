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

constexpr int kMostViews = 8, kMostSteps = 8;
// Any ordinary score vanishes in a sum with this.
constexpr float kAbsorbing = -1e30F;

const Pattern kProduct("MatMul(q, k)"), kScaled("Mul(x, #factor)"), kDivided("Div(x, #divisor)"),
    kCapped("Mul(Tanh(x), #cap)"), kBiased("Add(x, mask)"), kKept("Where(mask, x, #fill)"),
    kReplaced("Where(mask, #fill, x)"), kWeighted("Mul(x, $factors)"),
    kReshaped("Reshape(x, shape)");
const Pattern kExpanded("Reshape(repeated:Expand(x, target), shape)"),
    kTiled("Reshape(repeated:Tile(x, target), shape)");
const Pattern kTriangle("Where(Equal(lower:Trilu(ones), 0), #hidden, #seen)"),
    kFilled("Expand(#fill, shape)");

// The way from the product of queries and keys to the input of the softmax.
struct Scores {
  struct Mask {
    Value *mask, *fill;  // it is added, unless it is the condition of a Where with a fill
    bool hides;          // where the condition holds
    // If it is added in another shape than that of the scores, the Reshape back to theirs.
    const Node* back = nullptr;
  };
  Value *q, *k;
  double scale = 1;
  Value* factors = nullptr;  // constant along the keys, such as one for each head
  float softcap = 0;
  std::vector<Mask> masks;

  bool is_plain() const { return softcap == 0 && masks.empty(); }
};

std::optional<Scores> find_scores(Value* value, int steps = kMostSteps);

// Scores that are reshaped just to have masks added, as for shifted windows. `back` undoes that.
std::optional<Scores> find_reshaped_scores(Value* value, const Node& back, int steps) {
  std::optional<Scores> found;
  if (steps == 0 || value->uses() != 1) return found;
  const auto start = [&](const Match& m) {
    if (m["x"]->fact.shape == back.output()->fact.shape) found = find_scores(m["x"], steps - 1);
    return found.has_value();
  };
  const auto mask = [&](const Match& m) {
    if (m.has_ranks()) found = find_reshaped_scores(m["x"], back, steps - 1);
    if (found) found->masks.push_back({.mask = m["mask"], .back = &back});
    return found.has_value();
  };
  return kReshaped.match(value, start) || kBiased.match(value, mask) ? found : std::nullopt;
}

std::optional<Scores> find_scores(Value* value, int steps) {
  std::optional<Scores> found;
  if (steps == 0 || value->uses() != 1) return found;
  const auto after = [&](const Pattern& pattern, auto extend) {
    return pattern.match(value, [&](const Match& m) {
      found = m.has_ranks() && m.is_closed() ? find_scores(m["x"], steps - 1) : std::nullopt;
      return found && extend(m, *found);
    });
  };
  const auto scale = [](const Match& m, Scores& scores) {
    scores.scale *= m["factor"] != nullptr ? m.number("factor") : 1 / m.number("divisor");
    return scores.is_plain();
  };
  const auto weigh = [](const Match& m, Scores& scores) {
    const Tensor& factors = m["factors"]->constant();
    // Narrower queries would round, or overflow.
    return scores.is_plain() && factors.dtype == DType::Float32 && factors.rank() > 0 &&
           factors.shape.back() == 1 &&
           std::ranges::all_of(factors.span<float>(), [](float f) { return std::isfinite(f); }) &&
           std::exchange(scores.factors, m["factors"]) == nullptr;
  };
  const auto reshaped = [&](const Match& m) {
    const auto shape = value->fact.concrete_shape();
    if (!shape || count_of(*shape) == 0 || !m["x"]->fact.concrete_shape()) return false;
    found = find_reshaped_scores(m["x"], *value->producer, steps - 1);
    return found.has_value();
  };
  const auto cap = [](const Match& m, Scores& scores) {
    if (!scores.is_plain()) return false;
    scores.softcap = static_cast<float>(m.number("cap"));
    scores.scale *= scores.softcap;
    return scores.softcap > 0 && std::isnormal(scores.softcap);
  };
  const auto mask = [](bool hides) {
    return [=](const Match& m, Scores& scores) {
      scores.masks.push_back({m["mask"], m["fill"], hides});
      return m["fill"] == nullptr || m.number("fill") < 0;
    };
  };
  const auto start = [&](const Match& m) {
    found = {m["q"], m["k"]};
    return m.has_ranks();
  };
  const bool fits = kProduct.match(value, start) || after(kScaled, scale) ||
                    after(kDivided, scale) || after(kCapped, cap) || after(kBiased, mask(false)) ||
                    after(kKept, mask(false)) || after(kReplaced, mask(true)) ||
                    after(kWeighted, weigh) || kReshaped.match(value, reshaped);
  return fits ? found : std::nullopt;
}

// Joins the masks into one bias. Returns false if that could not tell fills from added terms.
bool join_masks(Builder& b, const Scores& scores, heads::Options& options) {
  bool adds = false;
  for (const auto& [mask, fill, hides, back] : scores.masks) {
    adds |= fill == nullptr;
    if (fill == nullptr) continue;
    options.fill = std::max(options.fill.value_or(-INFINITY),
                            static_cast<float>(fill->constant().to_double()));
  }
  if (adds && options.fill > kAbsorbing) return false;
  Value*& bias = options.bias;
  for (auto next = scores.masks.begin(); next != scores.masks.end();) {
    auto [mask, fill, hides, back] = *next++;
    if (back != nullptr) {
      while (next != scores.masks.end() && next->back == back) mask = plus(b, mask, next++->mask);
      const auto sizes = [&](const Value* x) { return b.ints(*x->fact.concrete_shape()); };
      mask =
          b.op("Reshape", {b.op("Expand", {mask, sizes(back->inputs[0])}), sizes(back->output())});
    }
    if (fill == nullptr) {
      bias = plus(b, mask, bias);
      continue;
    }
    if (bias == nullptr) bias = b.scalar(0, fill);
    bias = b.op("Where", {mask, hides ? fill : bias, hides ? bias : fill});
  }
  return true;
}

// Multiplies the queries in place of the scores. Across narrow heads the factors are repeated, so
// that the product runs along all the heads of a position at once.
Value* weighted(Builder& b, Value* q, Value* factors) {
  constexpr int64_t kWideHead = 64;
  const Dim& width = Builder::shape(q).back();
  if (width.is_constant() && width.value() < kWideHead) {
    const Tensor& given = factors->constant();
    Shape shape = given.shape;
    shape.back() = width.value();
    const Tensor repeated = Tensor::empty(given.dtype, shape);
    float* to = repeated.as<float>();
    for (const float factor : given.span<float>()) to = std::fill_n(to, shape.back(), factor);
    factors = b.constant(repeated);
  }
  return b.op("Mul", {q, factors});
}

// Moves a constant factor of an operand into `scale`.
Value* unscaled(Value* operand, double& scale) {
  kScaled.match(operand, [&](const Match& m) {
    if (!m.has_ranks()) return false;
    scale *= m.number("factor");
    operand = m["x"];
    return true;
  });
  return operand;
}

// The same view of the 16-bit tensor that `x` widens, or else `x`. A cache is read in its own type.
Value* narrow(Builder& b, Value* x, int views = kMostViews) {
  const Node* node = x->producer;
  if (node == nullptr || node->attributes.has(kReserved) || x->fact.dtype != DType::Float32)
    return x;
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
  const auto scores = m.has_ranks() && m.is_closed() ? find_scores(m["scores"]) : std::nullopt;
  if (!scores) return nullptr;
  for (const Value* operand : {scores->q, scores->k, m["v"]}) {
    const DType dtype = operand->fact.dtype;
    if (widened(dtype) != DType::Float32 || bits_of(dtype) < 16 || rank_of(operand) < 2)
      return nullptr;
  }
  const size_t rank = rank_of(m["weights"]);
  heads::Options options{.zero_for_nan = m["guard"] != nullptr, .softcap = scores->softcap};
  if (normalize_axis(m.node("weights").attributes.integer("axis", -1), rank) + 1 != rank ||
      !join_masks(b, *scores, options)) {
    return nullptr;
  }
  double scale = scores->scale;
  Value* q = unscaled(scores->q, scale);
  if (scores->factors != nullptr) q = weighted(b, q, scores->factors);
  Value* k = untransposed(b, narrow(b, unscaled(scores->k, scale)));
  k = narrow(b, unscaled(k, scale));
  Value* v = narrow(b, m["v"]);
  options.scale = static_cast<float>(scale);
  if (!std::isnormal(*options.scale) || !k->fact.shape || !v->fact.shape) return nullptr;
  options.grouped = share_heads(b, q, k, v, options.bias);
  if (options.bias != nullptr && !options.fill && is_causal(options.bias, q, k)) {
    options.bias = nullptr;
    options.right_window = 0;
  }
  return heads::attend(b, q, k, v, options).output;
}

// Never destroyed: other threads may still be loading at exit.
const RuleSet& kRules = *[] {
  auto* rules = new RuleSet;
  rules->add({{"attention",
               {"MatMul(weights:Softmax(scores), v)",
                "MatMul(guard:Where(IsNaN(weights:Softmax(scores)), 0, weights), v)"},
               fuse}});
  return rules;
}();

}  // namespace

void fuse_attention(Graph& graph) {
  rewrite(graph, [&](Node& node) { return kRules.apply(graph, node); });
}

}  // namespace graphkiln
