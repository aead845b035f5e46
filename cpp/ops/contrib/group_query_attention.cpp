// The attention operator that onnxruntime-genai's model builder emits.

#include <algorithm>

#include "ops/attention/cache_update.h"
#include "ops/attention/dot_product.h"
#include "ops/core/op.h"
#include "ops/support/choice.h"

namespace graphkiln {
namespace {

using namespace helpers;
using Stage = heads::Options::Stage;

enum Input : uint8_t {
  Query,
  Key,
  Val,
  PastKey,
  PastValue,
  LastPositions,
  TotalLength,
  Cos,
  Sin,
  Positions,
  Bias,
  Sink,
  KeyScale,
  ValueScale,
  QueryNorm,
  KeyNorm,
  QueryLengths,
};

struct Operands {
  Value *q, *k, *v;
};

// Each batch entry has lengths of its own. `total` is at least the longest.
struct Lengths {
  Value *past, *present, *total, *queries;
};

// How a cache stores keys or values: as they are, or as multiples of a scale in 8 or 4 bits.
class Storage {
 public:
  Storage(Builder& b, std::string_view attribute, Input scale) : b_(b) {
    enum class Scales : uint8_t { None, One, PerChannel };
    const auto scales =
        choice<Scales>(b.attributes, attribute, {"NONE", "PER_TENSOR", "PER_CHANNEL"});
    if (scales == Scales::None) return;
    bits_ = b.attributes.integer("kv_cache_bit_width", 0);
    require(bits_ == 4 || bits_ == 8, "kv_cache_bit_width must be 4 or 8, but is ", bits_);
    require(b.in(scale) != nullptr, "its attribute ", attribute, " needs a scale");
    Value* given = b.cast(b.in(scale), DType::Float32);
    scale_ = scales == Scales::One ? reshape(b, given, {})
                                   : reshape(b, given, {count_attribute(b, "kv_num_heads"), 1, -1});
  }

  // Four bits hold a number plus 8, and the first of two lies in the low ones.
  Value* encode(Value* x) const {
    if (scale_ == nullptr) return x;
    const int limit = 1 << (bits_ - 1);
    x = b_.op("Round", {b_.op("Div", {b_.cast(x, DType::Float32), scale_})});
    x = b_.op("Clip", {x, b_.scalar(-limit, x), b_.scalar(limit - 1, x)});
    if (bits_ == 8) return b_.cast(x, DType::Int8);
    x = with("Add", x, limit);
    Value* high = times(b_, slice(b_, x, 3, 1, INT64_MAX, 2), 16);
    return b_.cast(plus(b_, slice(b_, x, 3, 0, INT64_MAX, 2), high), DType::UInt8);
  }

  Value* decode(Value* x) const {
    if (scale_ == nullptr) return x;
    x = b_.cast(x, DType::Float32);
    if (bits_ == 4) {
      Value* high = b_.op("Floor", {with("Div", x, 16)});
      Value* low = b_.op("Sub", {x, times(b_, high, 16)});
      Value* pairs = concat(b_, {unsqueeze(b_, low, {4}), unsqueeze(b_, high, {4})}, 4);
      Value* lanes = b_.op("Shape", {x}, {{"end", int64_t{3}}});
      x = with("Sub", reshape(b_, pairs, {lanes, compute(b_, "Mul", length(b_, x, 3), 2)}), 8);
    }
    return b_.op("Mul", {x, scale_});
  }

 private:
  Value* with(const char* type, Value* x, double number) const {
    return b_.op(type, {x, b_.scalar(number, x)});
  }

  Builder& b_;
  Value* scale_ = nullptr;
  int64_t bits_ = 0;
};

Operands split_operands(Builder& b) {
  const int64_t count = count_attribute(b, "num_heads");
  const int64_t shared = count_attribute(b, "kv_num_heads");
  if (b.in(Key) != nullptr || b.in(Val) != nullptr) {
    return {heads::split(b, b.in(Query), count), heads::split(b, b.in(Key), shared),
            heads::split(b, b.in(Val), shared)};
  }
  const Values parts = b.op(
      "Split", {heads::split(b, b.in(Query), count + 2 * shared), b.ints({count, shared, shared})},
      {{"axis", int64_t{1}}}, 3);
  return {parts[0], parts[1], parts[2]};
}

// A size of `x`, taken from an input of the graph if one has it. Then all layers compute their
// lengths and angles from the same values, and so only once.
Value* common_length(Builder& b, Value* x, int64_t axis) {
  const Dim& size = Builder::shape(x)[axis];
  for (Value* input : b.graph.inputs) {
    if (size.is_constant() || !input->fact.shape) continue;
    const Dims& shape = *input->fact.shape;
    if (const auto found = std::ranges::find(shape, size); found != shape.end())
      return length(b, input, found - shape.begin());
  }
  return length(b, x, axis);
}

Lengths lengths_of(Builder& b, Value* q) {
  const auto vector = [&](Input input, Size size) {
    require(b.in(input) != nullptr, "its input ", int{input}, " is missing");
    return reshape(b, b.cast(b.in(input), DType::Int64), {size});
  };
  Value* batch = common_length(b, q, 0);
  Value* queries = common_length(b, q, 2);
  Value* present = compute(b, "Add", vector(LastPositions, batch), 1);
  // A first prompt may be padded on the right, and so be longer than its length.
  Value* past = b.in(QueryLengths) != nullptr
                    ? compute(b, "Sub", present, vector(QueryLengths, batch))
                    : compute(b, "Max", compute(b, "Sub", present, queries), 0);
  return {past, present, vector(TotalLength, 1), queries};
}

Value* normalized(Builder& b, Value* x, Input weight, std::string_view epsilon) {
  if (b.in(weight) == nullptr) return x;
  const float shared = b.attributes.real("qk_norm_epsilon", 1e-6F);
  return b.op("RMSNormalization", {x, b.in(weight)},
              {{"epsilon", b.attributes.real(epsilon, shared)}});
}

Value* positions_of(Builder& b, const Lengths& lengths) {
  const auto from = [&](Value* first) {
    return compute(b, "Add", unsqueeze(b, first, {1}), count_up(b, lengths.queries));
  };
  Value* given = b.in(Positions);
  if (given == nullptr) return from(lengths.past);
  if (b.in(QueryLengths) != nullptr) return given;
  // In a first prompt only the first position is read, and the others follow from it.
  Value* first = slice(b, reshape(b, given, {-1}), 0, 0, 1);
  return b.op("Where", {compute(b, "Equal", lengths.total, lengths.queries), from(first), given});
}

// A layer that shares the cache of another brings no keys of its own.
bool may_lack_keys(const Operands& x) { return Builder::shape(x.k)[2] != Builder::shape(x.q)[2]; }

void rotate(Builder& b, Operands& x, const Lengths& lengths) {
  const bool interleaved = b.attributes.flag("rotary_interleaved");
  Value* positions = positions_of(b, lengths);
  Value* of_keys = may_lack_keys(x) ? slice(b, positions, 1, 0, length(b, x.k, 2)) : positions;
  x.q = heads::rotate_at(b, x.q, positions, b.in(Cos), b.in(Sin), interleaved);
  x.k = heads::rotate_at(b, x.k, of_keys, b.in(Cos), b.in(Sin), interleaved);
}

heads::Options options_of(Builder& b, Value* q, const Lengths& lengths) {
  const int64_t window = b.attributes.integer("local_window_size", -1);
  require(window == -1 || window > 0, "local_window_size is out of range: ", window);
  heads::Options options{.bias = b.in(Bias),
                         .past = lengths.past,
                         .lengths = lengths.present,
                         .left_window = window > 0 ? window - 1 : -1,
                         .right_window = b.attributes.flag("causal", true) ? 0 : -1,
                         .zero_hidden_rows = window > 0,
                         .scale = heads::nonzero_scale(b),
                         .softcap = b.attributes.real("softcap", 0),
                         .sink = b.in(Sink)};
  if (options.sink == nullptr && b.attributes.integer("smooth_softmax", 0) == 1)
    options.sink = b.scalar(0, q);
  const int64_t report = b.attributes.integer("qk_output", 0);
  if (report == 1 || report == 2) options.report = report == 1 ? Stage::Biased : Stage::Normalized;
  return options;
}

// The columns of a bias for `count` keys from position `first` on.
Value* bias_from(Builder& b, Value* bias, Value* first, Value* count) {
  expect_rank(bias, 4, "attention_bias");
  Value* columns = compute(b, "Add", reshape(b, first, {-1, 1, 1, 1}), count_up(b, count));
  columns = compute(b, "Min", columns, compute(b, "Sub", length(b, bias, 3), 1));
  const auto spread = [&](Value* x) {
    Value* rows = concat(b, {length(b, first, 0), length(b, bias, 1), length(b, bias, 2)}, 0);
    return b.op("Expand", {x, concat(b, {rows, b.ints({1})}, 0)});
  };
  return b.op("GatherElements", {spread(bias), spread(columns)}, {{"axis", int64_t{3}}});
}

// These two return the present keys and values, and leave in `x` those that are attended to.
Values extend_caches(Builder& b, Operands& x, const Lengths& lengths) {
  Values present;
  for (const auto& [past, added] : {std::pair(PastKey, &x.k), std::pair(PastValue, &x.v)}) {
    present.push_back(b.in(past) != nullptr
                          ? caches::update(b, b.in(past), *added, lengths.past, lengths.total, 2)
                          : *added);
    *added = slice(b, present.back(), 2, 0, lengths.total);
  }
  return present;
}

Values slide_caches(Builder& b, Operands& x, const Lengths& lengths, heads::Options& options) {
  require(options.left_window >= 0 && options.right_window == 0 && b.in(PastKey) != nullptr,
          "sliding_window_cache needs a causal local_window_size, past_key and past_value");
  if (options.report != Stage::None) unsupported("sliding_window_cache rules out qk_output");
  Value* starts = lengths.past;
  if (may_lack_keys(x))
    starts = compute(b, "Max", starts, compute(b, "Sub", lengths.present, length(b, x.k, 2)));
  const auto slide = [&](Input past, Value* added) {
    return b.op(std::string(caches::kUpdate),
                {b.in(past), added, starts, lengths.total, lengths.present},
                {{"window", options.left_window + 1}}, 3);
  };
  const Values keys = slide(PastKey, x.k);
  const Values values = slide(PastValue, x.v);
  x.k = keys[caches::Visible];
  x.v = values[caches::Visible];
  Value* first = keys[caches::First];
  options.past = compute(b, "Sub", lengths.past, first);
  // Causality hides the rest too, but would not stop a NaN in it.
  options.lengths = compute(b, "Add", options.past, lengths.queries);
  if (options.bias != nullptr) options.bias = bias_from(b, options.bias, first, length(b, x.k, 2));
  return {keys[caches::Present], values[caches::Present]};
}

// Ahead of the softmax, ONNX Runtime reports zero for a key that a query does not see.
Value* with_hidden_zeroed(Builder& b, const Operands& x, const heads::Options& options,
                          Value* scores) {
  heads::Mask mask(b, x.q, x.k, options.past);
  mask.allow_first(options.lengths);
  mask.reach_back(options.left_window);
  mask.reach_ahead(options.right_window);
  Value* zero = b.scalar(0, scores);
  return b.op("Where", {b.op("Equal", {mask.additive(1, nullptr), zero}), scores, zero});
}

void expand_group_query_attention(Builder& b) {
  require((b.in(PastKey) == nullptr) == (b.in(PastValue) == nullptr),
          "past_key and past_value go together");
  for (const Input past : {PastKey, PastValue}) {
    if (b.in(past) != nullptr) expect_rank(b.in(past), 4, "cache");
  }
  Operands x = split_operands(b);
  const Lengths lengths = lengths_of(b, x.q);
  x.q = normalized(b, x.q, QueryNorm, "q_norm_epsilon");
  x.k = normalized(b, x.k, KeyNorm, "k_norm_epsilon");
  if (b.attributes.flag("do_rotary")) rotate(b, x, lengths);

  heads::Options options = options_of(b, x.q, lengths);
  const Storage keys(b, "k_quant_type", KeyScale);
  const Storage values(b, "v_quant_type", ValueScale);
  x.k = keys.encode(x.k);
  x.v = values.encode(x.v);
  const Values present = b.attributes.flag("sliding_window_cache")
                             ? slide_caches(b, x, lengths, options)
                             : extend_caches(b, x, lengths);
  auto [y, scores] = heads::attend(b, x.q, keys.decode(x.k), values.decode(x.v), options);
  if (options.report == Stage::Biased) scores = with_hidden_zeroed(b, x, options, scores);
  b.replace({heads::merge(b, y), present[0], present[1], scores});
}

const Operators registered{
    {.name = "com.microsoft.GroupQueryAttention",
     .inputs = {1, 17},
     .outputs = {1, 4},
     .types = Floats,
     .expand = expand_group_query_attention},
};

}  // namespace
}  // namespace graphkiln
