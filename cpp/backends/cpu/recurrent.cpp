// RNN, GRU and LSTM with their usual activations. The input's share of all time steps is one MatMul
// ahead of the node, which then takes that in place of its input.

#include <algorithm>
#include <cmath>

#include "backends/cpu/fusion.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/product.h"
#include "backends/cpu/simd/gates.h"
#include "base/thread_pool.h"
#include "base/watch.h"
#include "base/work.h"
#include "ops/indexing.h"
#include "ops/inference.h"
#include "ops/operands.h"
#include "ops/recurrence.h"

namespace graphkiln::cpu {
namespace {

using enum Recurrence::Input;

// A GRU's last gate has a product and a bias of its own, since the reset gate comes in between.
constexpr size_t kResetWeights = kW;
int64_t direct_gates(const Recurrence& layer) {
  return layer.cell == Recurrence::Gru ? 2 : layer.gates;
}

bool is_usual(const Recurrence& layer) {
  std::vector<GateFunction> usual(layer.cell + 1, {GateFunction::Tanh});
  if (layer.cell != Recurrence::Rnn) usual[0].kind = GateFunction::Sigmoid;
  return std::isinf(layer.clip) && !layer.input_forget &&
         std::ranges::count(layer.functions, usual) == layer.directions;
}

Value* lower(Builder& b, const Match& m) {
  const Recurrence layer(b.node);
  const Tensor& w = m["w"]->constant();
  const Tensor& r = m["r"]->constant();
  if (!is_float(m["x"]) || !is_usual(layer) || w.rank() != 3 || r.rank() != 3 || w.count() == 0)
    return nullptr;
  if (m["bias"] != nullptr && !m["bias"]->constant()) return nullptr;
  const int64_t size = r.shape[2];
  const int64_t width = layer.gates * size;
  const int64_t direct = direct_gates(layer) * size;
  const Tensor bias = m["bias"] != nullptr ? m["bias"]->constant()
                                           : Tensor::zeros(w.dtype, {layer.directions, 2 * width});
  // With an input of unknown rank, the shape rule has not checked these yet.
  if (r.shape != Shape{layer.directions, width, size} ||
      w.shape != Shape{layer.directions, width, w.shape[2]} ||
      bias.shape != Shape{layer.directions, 2 * width} ||
      b.attributes.integer("hidden_size", size) != size) {
    return nullptr;
  }

  std::vector<float> input_bias;
  std::vector<float> reset_bias;
  for (const float* row = bias.as<float>(); row != bias.as<float>() + bias.count();
       row += 2 * width) {
    for (int64_t i = 0; i < width; ++i)
      input_bias.push_back(row[i] + (i < direct ? row[width + i] : 0));
    reset_bias.insert(reset_bias.end(), row + width + direct, row + 2 * width);
  }
  const auto packed_columns = [&](int64_t first, int64_t count) {
    return b.constant(
        pack_weights(r, {{layer.directions, size, count}, {width * size, 1, size}, first * size}));
  };
  const Tensor projection = w.gathered({{w.shape[2], layer.directions * width}, {1, w.shape[2]}});
  Values inputs = b.node.inputs;
  inputs.resize(std::max<size_t>(inputs.size(), kBias + 1));
  inputs[kX] = b.op("Add", {b.op("MatMul", {m["x"], b.constant(projection)}),
                            b.constant(Tensor::of(input_bias))});
  inputs[kR] = packed_columns(0, direct);
  inputs[kResetWeights] = direct < width ? packed_columns(direct, size) : nullptr;
  inputs[kBias] = direct < width ? b.constant(Tensor::of(reset_bias)) : nullptr;
  Attributes attributes = b.attributes;
  attributes.erase("formula");  // not to be taken from a model
  attributes.set("hidden_size", size);
  b.replace(b.op("graphkiln." + b.node.type, inputs, attributes, b.node.outputs.size()));
  return b.results()[0];
}

void infer(Inference& rule) {
  const Recurrence layer(rule.node);
  expect_float(rule, kX);
  const Dim size = rule.attributes.get<int64_t>("hidden_size");
  require(size.value() > 0 && size.value() <= INT32_MAX, "its hidden_size is out of range");
  const Dim directions = layer.directions;
  const Dim width = size * layer.gates;
  const auto expect_packed = [&](size_t input, const Dim& columns) {
    require(rule.dtype(input) == DType::Float32 || rule.dtype(input) == DType::BFloat16,
            "its weights are not packed");
    expect_shape(rule, input, {directions, size, Panels::count(1, columns.value())});
  };
  expect_packed(kR, size * direct_gates(layer));
  if (layer.cell == Recurrence::Gru) {
    expect_packed(kResetWeights, size);
    require(rule.dtype(kBias) == DType::Float32, "its bias is not float32");
    expect_shape(rule, kBias, {directions * size});
  }
  // The rest is as for a layer whose input is already as wide as its gates.
  const Fact w{.dtype = DType::Float32, .shape = Dims{directions, width, directions * width}};
  const Fact r{.dtype = DType::Float32, .shape = Dims{directions, width, size}};
  std::vector<const Fact*> inputs{&rule.in(kX), &w, &r, nullptr};
  for (size_t i = kLengths; i < rule.input_count(); ++i)
    inputs.push_back(rule.has(i) ? &rule.in(i) : nullptr);
  for (const size_t output : {0, 1, 2}) rule.set_shape(output, unknown_dims(output == 0 ? 4 : 3));
  Inference plain(rule.node, inputs);
  find_op("LSTM")->infer(plain);
  for (size_t i = 0; i < rule.output_count(); ++i) rule.out(i).shape = plain.out(i).shape;
}

struct Layer {
  enum Operand : uint8_t { kSequence = kCell + 1, kLastHidden, kLastCell };

  Recurrence form;
  int64_t steps, batch, size;
  DType length_type;
  bool half_direct, half_reset;

  int64_t width() const { return form.gates * size; }
  // Per sequence: the hidden state, the cell, and the state's share of the gates.
  int64_t row_size() const { return round_up(2 * size + width(), 16); }
  int64_t position(int64_t step, int64_t item) const {
    return form.batch_first ? item * steps + step : step * batch + item;
  }
  int64_t state_at(int64_t direction, int64_t item) const {
    return (form.batch_first ? item * form.directions + direction : direction * batch + item) *
           size;
  }
  int64_t output_at(int64_t step, int64_t direction, int64_t item) const {
    if (form.batch_first) return (position(step, item) * form.directions + direction) * size;
    return step * form.directions * batch * size + state_at(direction, item);
  }

  void recall(const float* states, int64_t rows, const Panels& weights, const float* bias,
              float* out) const {
    const int64_t panel = routines<MatrixRoutines>().panel_columns;
    parallel_for(ceil_div(weights.columns, panel), weights.depth * weights.columns / 2,
                 [&](int64_t i, int) {
                   multiply(states, row_size(),
                            {.rows = rows,
                             .b = weights,
                             .first_column = i * panel,
                             .last_column = std::min(weights.columns, (i + 1) * panel),
                             .c = out,
                             .c_stride = row_size(),
                             .finish = {.bias = bias}});
                 });
  }

  // Takes up to a tile's rows of sequences through time together, sharing each read of the weights.
  void run(const Frame& frame, int64_t direction, int64_t first, std::span<const int64_t> lengths,
           float* hidden) const {
    const auto& gates = routines<GateRoutines>();
    const int64_t rows = std::ssize(lengths);
    const int64_t direct = direct_gates(form) * size;
    float* const cell = hidden + size;
    float* const recalled = cell + size;
    for (int64_t r = 0; r < rows; ++r) {
      for (const auto& [input, state] : {std::pair(kHidden, hidden), std::pair(kCell, cell)}) {
        std::fill_n(state + r * row_size(), size, 0.0F);
        if (frame.at(input) == nullptr || lengths[r] == 0) continue;
        std::copy_n(frame.at(input) + state_at(direction, first + r), size, state + r * row_size());
      }
      for (int64_t t = lengths[r]; t < steps; ++t)
        std::fill_n(frame.at(kSequence) + output_at(t, direction, first + r), size, 0.0F);
    }
    for (int64_t i = 0; i < std::ranges::max(lengths); ++i) {
      if (size >= 8 || i % 256 == 255) Watch::check();
      const auto for_live_rows = [&](FunctionRef<void(const float*, int64_t)> body, bool emits) {
        for (int64_t r = 0; r < rows; ++r) {
          if (i >= lengths[r]) continue;
          const int64_t t = form.runs_backwards(direction) ? lengths[r] - 1 - i : i;
          body(frame.at(kX) + (position(t, first + r) * form.directions + direction) * width(),
               r * row_size());
          if (emits)
            std::copy_n(hidden + r * row_size(), size,
                        frame.at(kSequence) + output_at(t, direction, first + r));
        }
      };
      recall(hidden, rows, Panels{frame.operands[kR], size, direct, half_direct}.nth(direction),
             nullptr, recalled);
      if (form.cell == Recurrence::Gru) {
        const bool late = form.linear_before_reset;
        float* const last = recalled + direct;
        const auto reset = [&](const float* given, int64_t at) {
          gates.gru_reset(given, recalled + at, (late ? last : hidden) + at,
                          (late ? last : cell) + at, size);
        };
        if (!late) for_live_rows(reset, false);
        recall(late ? hidden : cell, rows,
               Panels{frame.operands[kResetWeights], size, size, half_reset}.nth(direction),
               frame.at(kBias) + direction * size, last);
        if (late) for_live_rows(reset, false);
      }
      for_live_rows(
          [&](const float* given, int64_t at) {
            if (form.cell == Recurrence::Lstm)
              return gates.lstm(given, recalled + at, hidden + at, cell + at, size);
            (form.cell == Recurrence::Gru ? gates.gru_update : gates.rnn)(given, recalled + at,
                                                                          hidden + at, size);
          },
          true);
    }
    for (int64_t r = 0; r < rows; ++r) {
      for (const auto& [output, state] :
           {std::pair(kLastHidden, hidden), std::pair(kLastCell, cell)}) {
        if (frame.at(output) != nullptr)
          std::copy_n(state + r * row_size(), size,
                      frame.at(output) + state_at(direction, first + r));
      }
    }
  }

  void operator()(const Frame& frame) const {
    const Tensor given{length_type, {batch}, frame.operands[kLengths], nullptr};
    const Ints lengths = given ? sequence_lengths(given, steps) : Ints(batch, steps);
    const int64_t blocks = ceil_div(batch, kTileRows);
    const int64_t work = work_of({steps, blocks, size, width()});
    parallel_for(form.directions * blocks, work, [&](int64_t task, int thread) {
      const int64_t first = task % blocks * kTileRows;
      run(frame, task / blocks, first,
          std::span(lengths).subspan(first, std::min<int64_t>(kTileRows, batch - first)),
          frame.scratch(thread));
    });
  }
};

bool bind(Binder& binder) {
  Launch launch{.kernel = "recurrent"};
  for (size_t i = 0; i <= kCell; ++i)
    launch.reads.push_back(binder.has(i) ? binder.dense_input(i) : View{});
  for (size_t i = 0; i < 3; ++i)
    launch.writes.push_back(i < binder.node().outputs.size() ? binder.output(i) : View{});
  const Recurrence form(binder.node());
  const Shape& x = launch.reads[kX].shape;
  const Layer layer{form,
                    x[form.batch_first ? 1 : 0],
                    x[form.batch_first ? 0 : 1],
                    binder.attributes().get<int64_t>("hidden_size"),
                    launch.reads[kLengths].dtype,
                    launch.reads[kR].dtype == DType::BFloat16,
                    launch.reads[kResetWeights].dtype == DType::BFloat16};
  launch.workspace = kTileRows * layer.row_size() * sizeof(float);
  launch.flops = work_of({2, count_of(x), layer.size});
  launch.run = layer;
  binder.emit(std::move(launch));
  return true;
}

constexpr Op lowered(std::string_view name) {
  return {.name = name, .inputs = {1, 7}, .outputs = {1, 3}, .infer = infer};
}

const Lowerings lowerings{
    Pass::Regions,
    {{"recurrent",
      {"RNN*(x, $w, $r, bias?, lengths?, hidden?)", "GRU*(x, $w, $r, bias?, lengths?, hidden?)",
       "LSTM*(x, $w, $r, bias?, lengths?, hidden?, cell?)"},
      lower}}};
const Operators operators{lowered("graphkiln.RNN"), lowered("graphkiln.GRU"),
                          lowered("graphkiln.LSTM")};
const Restorable restorable{"graphkiln.RNN", "graphkiln.GRU", "graphkiln.LSTM"};
const Kernels kernels{{"graphkiln.RNN", bind}, {"graphkiln.GRU", bind}, {"graphkiln.LSTM", bind}};

}  // namespace
}  // namespace graphkiln::cpu
