#include "ops/nn/recurrence.h"

#include <array>
#include <cctype>
#include <limits>

#include "ops/support/choice.h"

namespace graphkiln {
namespace {

struct Known {
  std::string_view name;
  int parameters;
  GateFunction defaults;
};

constexpr auto kKnown = std::to_array<Known>({
    {"sigmoid", 0, {GateFunction::Sigmoid}},
    {"tanh", 0, {GateFunction::Tanh}},
    {"relu", 0, {GateFunction::Relu}},
    {"softsign", 0, {GateFunction::Softsign}},
    {"softplus", 0, {GateFunction::Softplus}},
    {"leakyrelu", 1, {GateFunction::LeakyRelu, 0.01F}},
    {"thresholdedrelu", 1, {GateFunction::ThresholdedRelu, 1}},
    {"elu", 1, {GateFunction::Elu, 1}},
    {"affine", 2, {GateFunction::Affine, 1, 0}},
    {"scaledtanh", 2, {GateFunction::ScaledTanh, 1, 1}},
    {"hardsigmoid", 2, {GateFunction::HardSigmoid, 0.2F, 0.5F}},
});

const Known& known(std::string_view name) {
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  for (const Known& entry : kKnown) {
    if (std::ranges::equal(name, entry.name, {}, lower)) return entry;
  }
  fail("its activation ", quote(name), " is unknown");
}

// Each function takes the next alpha and beta only if it has such a parameter.
std::vector<GateFunction> stated_functions(const Attributes& attributes) {
  const auto list = [&]<class T>(std::string_view name, T) {
    return attributes.has(name) ? std::span<const T>(attributes.get<std::vector<T>>(name))
                                : std::span<const T>();
  };
  const auto consume = [](std::span<const float>& values, float& parameter) {
    if (values.empty()) return;
    parameter = values.front();
    values = values.subspan(1);
  };
  auto alphas = list("activation_alpha", 0.0F);
  auto betas = list("activation_beta", 0.0F);
  std::vector<GateFunction> functions;
  for (const std::string& name : list("activations", std::string())) {
    const Known& entry = known(name);
    GateFunction& function = functions.emplace_back(entry.defaults);
    if (entry.parameters > 0) consume(alphas, function.alpha);
    if (entry.parameters > 1) consume(betas, function.beta);
  }
  return functions;
}

Recurrence::Cell cell_of(std::string_view type) {
  if (type.ends_with("RNN")) return Recurrence::Rnn;
  return type.ends_with("GRU") ? Recurrence::Gru : Recurrence::Lstm;
}

}  // namespace

Recurrence::Recurrence(const Node& node)
    : cell(cell_of(node.type)),
      gates(std::array{1, 3, 4}[cell]),
      batch_first(node.attributes.flag("layout")),
      linear_before_reset(node.attributes.flag("linear_before_reset")),
      input_forget(node.attributes.flag("input_forget")),
      clip(node.attributes.real("clip", std::numeric_limits<float>::infinity())) {
  const int direction =
      choice<int>(node.attributes, "direction", {"forward", "reverse", "bidirectional"});
  reverse = direction == 1;
  directions = direction == 2 ? 2 : 1;
  require(clip > 0, "its clip must be positive, but is ", clip);

  const int64_t each = cell + 1;
  std::vector<GateFunction> defaults(each, {GateFunction::Tanh});
  if (cell != Rnn) defaults[0].kind = GateFunction::Sigmoid;
  functions.assign(directions, defaults);
  const std::vector<GateFunction> stated = stated_functions(node.attributes);
  if (stated.empty()) return;
  // An RNN's default list has two entries, whatever its direction.
  require(std::ssize(stated) == each * directions || (cell == Rnn && stated.size() == 2),
          "it needs ", each * directions, " activations, but has ", stated.size());
  for (int64_t d = 0; d < directions; ++d)
    std::copy_n(&stated[d * each], each, functions[d].begin());
}

}  // namespace graphkiln
