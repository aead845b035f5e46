// A pointwise convolution of a Concat along the channels reads each part where it lies.

#include <algorithm>
#include <numeric>

#include "backends/cpu/conv/image_window.h"
#include "backends/cpu/elementwise/fusion.h"
#include "backends/cpu/gemm/rounding.h"
#include "ops/support/axes.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kMostParts = 8, kMostPieces = 32;

// Its inputs are the first part, the weights, the bias, and the other parts.
struct ConcatConv {
  static constexpr std::string_view kType = "graphkiln.ConcatConv";
  Packing weights;
  int64_t parts = 0, piece = 0;  // every part has a whole number of pieces

  void parameters(Parameters p) {
    weights.parameters(p);
    p("parts", parts);
    p("piece", piece);
  }

  static size_t input_of(int64_t part) { return part == 0 ? 0 : part + 2; }
  Panels panels() const {
    const Shape& shape = weights.shape;
    return panels_for(weights.operands, {shape[1], shape[0], shape[1] / piece});
  }

  void infer(Inference& rule) const {
    const Shape& shape = weights.shape;
    weights.check_for_gemm();
    require(!is_rounded(weights.operands) && shape.size() >= 3 && parts >= 2 &&
                parts <= kMostParts && piece > 0 && shape[1] % piece == 0 &&
                shape[1] / piece <= kMostPieces && count_of(shape) == shape[0] * shape[1] &&
                rule.input_count() > input_of(parts - 1),
            "its parts do not suit weights of shape ", shape);
    expect_packed(rule, 1, panels());
    Dims joined = rule.shape(0, shape.size());
    joined[1] = 0;
    for (int64_t part = 0; part < parts; ++part) {
      require(rule.has(input_of(part)), "it lacks a part");
      const Dims& own = rule.shape(input_of(part), shape.size());
      for (size_t axis = 0; axis < own.size(); ++axis) {
        require(axis == 1 ? !own[1].is_constant() || own[1].value() % piece == 0
                          : !differ(own[axis], joined[axis]),
                "it cannot join shapes ", rule.shape(0), " and ", own);
      }
      joined[1] = joined[1] + own[1];
    }
    const Fact x{.dtype = rule.in(0).dtype, .shape = std::move(joined)};
    std::vector<const Fact*> inputs{&x};
    for (size_t i = 1; i < rule.input_count(); ++i)
      inputs.push_back(rule.has(i) ? &rule.in(i) : nullptr);
    Inference whole(rule.node, inputs);
    require(rule.attributes.integer("group", 1) == 1 && !rule.attributes.has("strides") &&
                !rule.attributes.has("pads"),
            "it is not pointwise");
    infer_anchor(whole, "Conv", shape, parts + 2);
    rule.set_type(0, DType::Float32);
    rule.out().shape = whole.out().shape;
  }

  void bind(Binder& binder) const {
    Shape shape = binder.input(0).shape;
    const Ints order = channels_last(shape.size());
    std::vector<GemmRows> pieces;
    for (int64_t part = 0; part < parts; ++part) {
      View x = binder.input(input_of(part));
      if (x.strides[1] != 1) x = binder.dense_input(input_of(part), order);
      for (int64_t first = 0; first < x.shape[1]; first += piece) {
        Layout layout = Layout{x.shape, x.strides, first}.transposed(order);
        layout.shape.back() = piece;
        pieces.push_back(matrix_rows(x.with(std::move(layout))));
      }
    }
    shape[1] = weights.shape[0];
    Gemm{.name = "conv",
         .a = pieces[0],
         .more = {pieces.begin() + 1, pieces.end()},
         .b = binder.input(1),
         .panels = panels(),
         .result = {.shape = shape,
                    .order = order,
                    .spaced = true,
                    .bias = binder.has(2) ? binder.dense_input(2) : View{}}}
        .emit(binder);
  }
};

bool is_pointwise(const Shape& weights, const Attributes& conv) {
  const auto all_are = [&](std::string_view name, int64_t value) {
    return std::ranges::all_of(conv.ints(name), [&](int64_t each) { return each == value; });
  };
  return weights.size() >= 3 && count_of(weights) == weights[0] * weights[1] &&
         count_of(weights) > 0 && conv.integer("group", 1) == 1 && all_are("strides", 1) &&
         all_are("pads", 0);
}

Value* lower(Builder& b, const Match& m) {
  const Node* concat = m["x"]->producer;
  const Tensor& weights = m["w"]->constant();
  if (concat == nullptr || concat->type != "Concat" || m["x"]->uses() > 1 || !is_float(m["x"]) ||
      !m.has_ranks() || !is_pointwise(weights.shape, b.attributes) || concat->inputs.size() < 2 ||
      concat->inputs.size() > kMostParts ||
      normalize_axis(concat->attributes.get<int64_t>("axis"), weights.rank()) != 1) {
    return nullptr;
  }
  int64_t piece = 0;
  for (const Value* part : concat->inputs) {
    const auto& shape = part->fact.shape;
    if (!shape || shape->size() != weights.rank() || !(*shape)[1].is_constant() || (*shape)[1] == 0)
      return nullptr;
    piece = std::gcd(piece, (*shape)[1].value());
  }
  const int64_t filters = weights.shape[0];
  const int64_t channels = weights.shape[1];
  const int64_t pieces = channels / piece;
  if (piece < kFewChannels || pieces > kMostPieces ||
      rounding_for({channels, filters}, precision_of(b.node)))
    return nullptr;

  ConcatConv node{{weights.shape}, std::ssize(concat->inputs), piece};
  // The pieces are packed as a filter's taps are.
  const Tensor by_tap = weights.gathered({{filters, piece, pieces}, {channels, 1, piece}});
  const Tensor panels = pack_floats(by_tap, {{channels, filters}, {1, channels}},
                                    precision_of(b.node), node.weights.operands, pieces, true);
  Values inputs = concat->inputs;
  inputs.insert(inputs.begin() + 1, {b.constant(panels), m["bias"]});
  Attributes attributes;
  if (b.attributes.has("block_rows"))
    attributes.set("block_rows", b.attributes.get<int64_t>("block_rows"));
  return build_node(b, node, inputs, as_anchor(std::move(attributes), inputs.size()))[0];
}

const Registration registered({
    .nodes = {lowered<ConcatConv>({2, kMany})},
    .node_rules = {{"concat-conv", {"Conv(x, $w, bias?)"}, lower, 1}},
});

}  // namespace
}  // namespace graphkiln::cpu
