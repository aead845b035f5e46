// Linear attention, as the recurrence that defines it. ONNX Runtime's form stays as it is, since
// that runtime has no opset in which the standard's can share heads as freely.

#include "ops/nn/linear_attention.h"

#include <algorithm>
#include <cmath>

#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/choice.h"
#include "ops/support/operands.h"

namespace graphkiln {
namespace {

using enum LinearAttention::Input;

struct Options {
  int64_t query_heads, heads;
  bool decays, corrects;

  explicit Options(const Attributes& attributes)
      : query_heads(attributes.get<int64_t>("q_num_heads")),
        heads(attributes.get<int64_t>("kv_num_heads")) {
    if (const int64_t value_heads = attributes.integer("v_num_heads", 0); value_heads != 0) {
      require(query_heads == heads && value_heads >= heads,
              "v_num_heads needs q_num_heads = kv_num_heads, and no more of those");
      heads = value_heads;
    }
    const auto [fewer, more] = std::minmax(query_heads, heads);
    require(fewer > 0 && more <= INT32_MAX && more % fewer == 0, "its ", query_heads,
            " query heads do not fit ", heads, " value heads");
    const int rule =
        choice<int>(attributes, "update_rule", {"gated_delta", "gated", "delta", "linear"});
    decays = rule < 2;
    corrects = rule % 2 == 0;
    if (attributes.flag("state_window")) unsupported("its attribute state_window is not supported");
  }
};

Dim head_size(Inference& rule, size_t input, int64_t heads) {
  const Dim& width = rule.shape(input, 3)[2];
  require(!width.is_constant() || (width.value() > 0 && width.value() % heads == 0), "its input ",
          input, " has shape ", rule.shape(input), ", which does not hold ", heads, " heads");
  return width / heads;
}

// A gate has a number for each head, or else `other` for each token.
void check_gate(Inference& rule, size_t input, int64_t heads, const Dim& other) {
  const Dims& tokens = rule.shape(kQuery);
  const Dim& count = rule.shape(input, 3)[2];
  expect_shape(rule, input, {tokens[0], tokens[1], differ(count, other) ? heads : count});
}

void infer_linear_attention(Inference& rule) {
  const Options options(rule.attributes);
  const int64_t heads = options.heads;
  const bool standard = rule.node.type == "LinearAttention";
  for (const size_t input : {kKey, kValue, kDecay, kBeta}) rule.expect_same_types(kQuery, input);
  for (size_t i = 1; i < 3 && rule.has(kPast); ++i) rule.set_type(i, rule.dtype(kPast));
  for (const size_t input : {kQuery, kPast}) {
    if (!rule.has(input)) continue;
    rule.expect(input, Floats);
    if (rule.dtype(input) == DType::Float64) unsupported("float64 is not supported");
  }
  // ONNX Runtime ignores a gate that the rule has no use for.
  const auto fits = [&](size_t input, bool used) {
    return rule.has(input) == used || !(used || standard);
  };
  require(fits(kDecay, options.decays) && fits(kBeta, options.corrects),
          "it needs a decay just if its update_rule is gated, and a beta just if that is a delta");

  const Dim key_size = head_size(rule, kQuery, options.query_heads);
  const Dim value_size = head_size(rule, kValue, heads);
  const Dim batch = rule.shape(kQuery)[0];
  const Dim length = rule.shape(kQuery)[1];
  rule.set_shape({batch, length, value_size * std::max(heads, options.query_heads)});
  rule.set_shape(1, {batch, heads, key_size, value_size});
  rule.set_shape(2, {batch, length, heads, key_size, value_size});
  expect_shape(rule, kValue, {batch, length, value_size * heads});
  expect_shape(rule, kPast, {batch, heads, key_size, value_size});

  const Dim keys = rule.shape(kKey, 3)[2];
  expect_shape(
      rule, kKey,
      {batch, length, standard ? key_size * rule.attributes.get<int64_t>("kv_num_heads") : keys});
  if (keys.is_constant() && key_size.is_constant()) {
    const int64_t key_heads = keys.value() / key_size.value();
    require(key_heads > 0 && keys == key_size * key_heads && heads % key_heads == 0,
            "its keys have shape ", rule.shape(kKey), ", which does not fit ", heads,
            " heads of size ", key_size);
  }
  if (options.decays) check_gate(rule, kDecay, heads, key_size * heads);
  if (options.corrects) check_gate(rule, kBeta, heads, 1);
}

// The matrix's transpose times a vector.
void recall(const LinearAttention& a, const float* state, const float* key, float* to) {
  std::fill_n(to, a.value_size, 0);
  for (int64_t i = 0; i < a.key_size; ++i) {
    for (int64_t j = 0; j < a.value_size; ++j) to[j] += key[i] * state[i * a.value_size + j];
  }
}

void run_head(const Call& call, const LinearAttention& a, int64_t entry, int64_t head) {
  const int64_t size = a.key_size * a.value_size;
  const int64_t place = (entry * a.heads + head) * size;
  const auto in = [&](size_t input) { return call.in(input).as<float>(); };
  float* state = call.out(1).as<float>() + place;
  if (call.has(kPast)) {
    cancellable_copy(in(kPast) + place, size, state);
  } else {
    cancellable_fill(state, size, 0.0F);
  }
  std::vector<float> update(a.value_size);
  cancellable_for(a.length, [&](int64_t t) {
    check_cancelled_before(size);
    const int64_t token = entry * a.length + t;
    const float* key = in(kKey) + a.key_at(token, head);
    const float* value = in(kValue) + a.value_at(token, head);
    for (int64_t i = 0; a.decays > 0 && i < a.key_size; ++i) {
      const float kept = std::exp(in(kDecay)[a.decay_at(token, head) + i % a.decays_per_head()]);
      for (int64_t j = 0; j < a.value_size; ++j) state[i * a.value_size + j] *= kept;
    }
    if (a.betas > 0) {
      const float beta = in(kBeta)[a.beta_at(token, head)];
      recall(a, state, key, update.data());
      for (int64_t j = 0; j < a.value_size; ++j) update[j] = beta * (value[j] - update[j]);
      value = update.data();
    }
    for (int64_t i = 0; i < a.key_size; ++i) {
      for (int64_t j = 0; j < a.value_size; ++j) state[i * a.value_size + j] += key[i] * value[j];
    }
    for (int64_t h = head * a.outputs_per_head(); h < (head + 1) * a.outputs_per_head(); ++h) {
      check_cancelled_before(size);
      float* y = call.out().as<float>() + a.output_at(token, h);
      recall(a, state, in(kQuery) + a.query_at(token, h), y);
      for (int64_t j = 0; j < a.value_size; ++j) y[j] *= a.scale;
    }
    if (call.output_count() > 2)
      std::copy_n(state, size, call.out(2).as<float>() + (token * a.heads + head) * size);
  });
}

void linear_attention(Call& call) {
  std::array<Shape, 6> shapes;
  for (size_t i = 0; i < shapes.size(); ++i) shapes[i] = call.has(i) ? call.in(i).shape : Shape{};
  const LinearAttention a(call.node, shapes);
  parallel_for(a.batch * a.heads, work_of({a.length + 1, call.out(1).count()}),
               [&](int64_t task, int) { run_head(call, a, task / a.heads, task % a.heads); });
}

const Operators registered{
    {.name = "LinearAttention",
     .inputs = {3, 6},
     .outputs = {2, 3},
     .types = Floats,
     .flags = Widens,
     .infer = infer_linear_attention,
     .kernel = linear_attention},
    {.name = "com.microsoft.LinearAttention",
     .inputs = {3, 6},
     .outputs = {2},
     .types = Floats,
     .flags = Widens,
     .infer = infer_linear_attention,
     .kernel = linear_attention},
};

}  // namespace

LinearAttention::LinearAttention(const Node& node, const std::array<Shape, 6>& shapes) {
  const Options options(node.attributes);
  batch = shapes[kQuery][0];
  length = shapes[kQuery][1];
  heads = options.heads;
  query_heads = options.query_heads;
  output_heads = std::max(heads, query_heads);
  key_size = shapes[kQuery][2] / query_heads;
  value_size = shapes[kValue][2] / heads;
  key_heads = shapes[kKey][2] / key_size;
  decays = options.decays ? shapes[kDecay][2] : 0;
  betas = options.corrects ? shapes[kBeta][2] : 0;
  scale = node.attributes.real("scale", 0);
  if (scale == 0) scale = 1 / std::sqrt(static_cast<float>(key_size));
}

}  // namespace graphkiln
