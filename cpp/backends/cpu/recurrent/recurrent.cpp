// RNN, GRU and LSTM with their usual activations. The input's share of all time steps is one MatMul
// ahead of the node, which then takes that in place of its input.

#include <algorithm>
#include <cmath>

#include "backends/cpu/gemm/gemm.h"
#include "backends/cpu/microkernels/gates.h"
#include "base/system/cancellation.h"
#include "base/system/thread_pool.h"
#include "base/system/work.h"
#include "ops/nn/recurrence.h"
#include "ops/support/indexing.h"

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

// `Recurrence` tells the cell from the type's ending.
template <Recurrence::Cell cell>
struct Recurrent {
  static constexpr std::string_view kType = cell == Recurrence::Rnn   ? "graphkiln.RNN"
                                            : cell == Recurrence::Gru ? "graphkiln.GRU"
                                                                      : "graphkiln.LSTM";
  int64_t size = 0;
  Operands direct = Operands::F32xF32, reset = Operands::F32xF32;

  void parameters(Parameters p) {
    p("hidden_size", size);
    p("direct_operands", direct);
    p("reset_operands", reset);
  }
  void infer(Inference& rule) const;
  void bind(Binder& binder) const;
};

template <Recurrence::Cell cell>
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
  Recurrent<cell> node{size};
  const auto packed_columns = [&](int64_t first, int64_t count, Operands& operands) {
    return b.constant(
        pack_floats(r, {{layer.directions, size, count}, {width * size, 1, size}, first * size},
                    precision_of(b.node), operands));
  };
  const Tensor projection = w.gathered({{w.shape[2], layer.directions * width}, {1, w.shape[2]}});
  Values inputs = b.node.inputs;
  inputs.resize(std::max<size_t>(inputs.size(), kBias + 1));
  inputs[kX] = b.op("Add", {b.op("MatMul", {m["x"], b.constant(projection)}),
                            b.constant(Tensor::of(input_bias))});
  inputs[kR] = packed_columns(0, direct, node.direct);
  inputs[kResetWeights] = direct < width ? packed_columns(direct, size, node.reset) : nullptr;
  inputs[kBias] = direct < width ? b.constant(Tensor::of(reset_bias)) : nullptr;
  Attributes attributes = b.attributes;
  attributes.erase("program");  // not to be taken from a model
  b.replace(build_node(b, node, inputs, attributes, b.node.outputs.size()));
  return b.results()[0];
}

template <Recurrence::Cell cell>
void Recurrent<cell>::infer(Inference& rule) const {
  const Recurrence layer(rule.node);
  expect_float(rule, kX);
  require(size > 0 && size <= INT32_MAX, "its hidden_size is out of range");
  const Dim directions = layer.directions;
  const Dim width = size * layer.gates;
  for (const Operands operands : {direct, reset}) Packing{{size, size}, operands}.check();
  expect_packed(rule, kR, panels_for(direct, {size, size * direct_gates(layer)}), layer.directions);
  if (cell == Recurrence::Gru) {
    expect_packed(rule, kResetWeights, panels_for(reset, {size, size}), layer.directions);
    expect_constant(rule, kBias, DType::Float32, {layer.directions * size});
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
  Panels direct_weights, reset_weights;

  int64_t tile_rows() const { return direct_weights.kernel->rows; }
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

  // Each thread reads its weights forwards and backwards in turn, to find the latest still cached.
  void recall(const float* states, int64_t rows, const Panels& weights, const float* bias,
              float* out, float* rounded, bool backwards) const {
    const MicroKernel& kernel = *weights.kernel;
    int64_t stride = row_size();
    if (kernel.round_rows != nullptr) {
      kernel.round_rows(states, stride, rows, size, reinterpret_cast<char*>(rounded));
      states = rounded;
      stride = weights.steps;
    }
    // One row reads several panels at once.
    const int64_t panel = kernel.columns * Streams::kMost;
    const int64_t count = ceil_div(weights.columns, panel);
    const int64_t share = ceil_div(count, int64_t{run_context().threads});
    parallel_for(count, weights.depth * weights.columns / 2, [&](int64_t i, int) {
      const int64_t first = i / share * share;
      if (backwards) i = first + std::min(first + share, count) - 1 - i;
      multiply(states, stride,
               {.rows = rows,
                .b = weights,
                .first_column = i * panel,
                .last_column = std::min(weights.columns, (i + 1) * panel),
                .c = out,
                .c_stride = row_size(),
                .post_ops = {.bias = bias}});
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
    float* const rounded = hidden + tile_rows() * row_size();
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
      if (size >= 8 || i % 256 == 255) check_cancelled();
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
      recall(hidden, rows, direct_weights.nth(frame.at(kR), direction), nullptr, recalled, rounded,
             i % 2 == 1);
      if (form.cell == Recurrence::Gru) {
        const bool late = form.linear_before_reset;
        float* const last = recalled + direct;
        const auto reset = [&](const float* given, int64_t at) {
          gates.gru_reset(given, recalled + at, (late ? last : hidden) + at,
                          (late ? last : cell) + at, size);
        };
        if (!late) for_live_rows(reset, false);
        recall(late ? hidden : cell, rows, reset_weights.nth(frame.at(kResetWeights), direction),
               frame.at(kBias) + direction * size, last, rounded, i % 2 == 1);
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
    const int64_t blocks = ceil_div(batch, tile_rows());
    const int64_t work = work_of({steps, blocks, size, width()});
    const int threads = form.directions * blocks > 1 ? 1 : run_context().threads;  // for each step
    parallel_for(form.directions * blocks, work, [&](int64_t task, int thread) {
      const ContextScope scope(&RunContext::threads, threads);
      const int64_t first = task % blocks * tile_rows();
      run(frame, task / blocks, first,
          std::span(lengths).subspan(first, std::min(tile_rows(), batch - first)),
          frame.scratch(thread));
    });
  }
};

template <Recurrence::Cell cell>
void Recurrent<cell>::bind(Binder& binder) const {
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
                    size,
                    launch.reads[kLengths].dtype,
                    panels_for(direct, {size, size * direct_gates(form)}),
                    panels_for(reset, {size, size})};
  launch.micro_kernel = layer.direct_weights.kernel->name;
  launch.workspace =
      layer.tile_rows() * sizeof(float) *
      (layer.row_size() + std::max(layer.direct_weights.steps, layer.reset_weights.steps));
  launch.flops = work_of({2, count_of(x), layer.size});
  launch.run = layer;
  binder.emit(std::move(launch));
}

template <Recurrence::Cell cell>
Registration::Entries entries(std::string pattern) {
  return {.nodes = {lowered<Recurrent<cell>>({1, 7}, {1, 3})},
          .region_rules = {{"recurrent", {std::move(pattern)}, lower<cell>}}};
}

const Registration rnn(entries<Recurrence::Rnn>("RNN*(x, $w, $r, bias?, lengths?, hidden?)")),
    gru(entries<Recurrence::Gru>("GRU*(x, $w, $r, bias?, lengths?, hidden?)")),
    lstm(entries<Recurrence::Lstm>("LSTM*(x, $w, $r, bias?, lengths?, hidden?, cell?)"));

}  // namespace
}  // namespace graphkiln::cpu
