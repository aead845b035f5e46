// Sequences and optionals.

#include <numeric>

#include "base/system/cancellation.h"
#include "base/tensor/copy.h"
#include "base/tensor/sequence.h"
#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"
#include "ops/support/scratch.h"

namespace graphkiln {
namespace {

// Up to this length, a sequence that is built and read in one graph becomes plain values.
constexpr int64_t kMostUnpacked = 64;

void give_sequence(Inference& rule, DType item) {
  rule.out() = {.dtype = DType::Sequence, .item = item};
}

const Sequence& sequence_in(const Call& call) { return Sequence::in(call.in(0)); }

// A sequence's shape is always known, so an empty one is there to be replaced.
Sequence& sequence_out(const Call& call) { return Sequence::in(call.out()); }

// A position that may count from the end. `spare` admits the one past the last item.
int64_t position_in(const Sequence& items, const Tensor& position, int64_t spare = 0) {
  const int64_t index = position.to_int();
  const int64_t size = items.size();
  require(index >= -size && index < size + spare, "position ", index, " is outside a sequence of ",
          size);
  return index < 0 ? index + size : index;
}

void infer_empty(Inference& rule) {
  give_sequence(rule, dtype_from_onnx(rule.attributes.integer("dtype", 1)));
}

void infer_construct(Inference& rule) {
  for (size_t i = 0; i < rule.input_count(); ++i) {
    rule.expect(i, Tensors);
    rule.expect_same_types(0, i);
  }
  give_sequence(rule, rule.dtype(0));
}

void construct(Call& call) {
  std::vector<Tensor> items(call.input_count());
  for (size_t i = 0; i < items.size(); ++i) items[i] = call.in(i).retained();
  sequence_out(call) = Sequence(std::move(items));
}

void infer_insert(Inference& rule) {
  rule.expect(1, Tensors);
  if (rule.has(2)) rule.expect(2, Integers);
  const DType item = rule.in(0).item;
  require(item == rule.dtype(1) || item == DType::Undefined || rule.dtype(1) == DType::Undefined,
          "it cannot put ", rule.dtype(1), " in a sequence of ", item);
  give_sequence(rule, item);
}

void insert(Call& call) {
  const Sequence& items = sequence_in(call);
  expect_scratch({items.size(), kTensorOverhead});
  const int64_t position = call.has(2) ? position_in(items, call.in(2), 1) : items.size();
  sequence_out(call) = items.with(position, call.in(1).retained());
}

void infer_erase(Inference& rule) {
  if (rule.has(1)) rule.expect(1, Integers);
  give_sequence(rule, rule.in(0).item);
}

void erase(Call& call) {
  const Sequence& items = sequence_in(call);
  const Tensor position = call.has(1) ? call.in(1) : Tensor::scalar(int64_t{-1});
  sequence_out(call) = items.without(position_in(items, position));
}

void infer_at(Inference& rule) {
  rule.expect(1, Integers);
  rule.set_type(0, rule.in(0).item);
}

void at(Call& call) { call.set(0, sequence_in(call)[position_in(sequence_in(call), call.in(1))]); }

void infer_length(Inference& rule) { rule.out() = {DType::Int64, Dims{}}; }
void length(Call& call) { *call.out().as<int64_t>() = sequence_in(call).size(); }

void infer_split(Inference& rule) {
  if (rule.has(1)) rule.expect(1, Integers);
  give_sequence(rule, rule.dtype(0));
  rule.axis(0);
}

// The lengths into which SplitToSequence cuts an axis. `split` may be absent.
Ints part_lengths(int64_t total, const Tensor& split) {
  if (split && split.rank() > 0) {
    const Ints lengths = split.to_ints();
    const bool fit =
        std::ranges::all_of(lengths, [](int64_t size) { return size >= 0; }) &&
        std::accumulate(lengths.begin(), lengths.end(), int64_t{0}, checked_add) == total;
    require(fit && split.rank() == 1, "cannot split an axis of ", total, " into parts of ",
            lengths);
    return lengths;
  }
  const int64_t size = split ? split.to_int() : 1;
  require(size > 0, "cannot split into parts of ", size);
  constexpr int64_t most_parts = 1 << 20;
  if (total / size > most_parts)
    raise(Fault::Resource, cat("it would make a sequence of over ", most_parts, " tensors"));
  Ints lengths(total / size, size);
  if (total % size != 0) lengths.push_back(total % size);
  return lengths;
}

bool drops_axis(const Node& split) {
  return split.input(1) == nullptr && !split.attributes.flag("keepdims", true);
}

void split(Call& call) {
  const Tensor& input = call.in(0);
  const size_t axis = call.axis(0);
  Layout part = input.layout();
  std::vector<Tensor> items;
  for (const int64_t size : part_lengths(input.shape[axis], call.has(1) ? call.in(1) : Tensor{})) {
    check_cancelled();
    part.shape[axis] = size;
    Shape& shape = items.emplace_back(input.gathered(part)).shape;
    if (drops_axis(call.node)) shape.erase(shape.begin() + static_cast<ptrdiff_t>(axis));
    part.offset += size * part.strides[axis];
  }
  sequence_out(call) = Sequence(std::move(items));
}

// The items of the node's first input as values, or none if they cannot be told at load. PyTorch
// exports `split` and `unbind` through a sequence, which would hide every shape after it.
Values unpacked(Builder& b) {
  const Node* source = b.in(0)->producer;
  if (source != nullptr && source->type == "SequenceConstruct") return source->inputs;
  if (source == nullptr || source->type != "SplitToSequence") return {};
  Value* whole = source->input(0);
  Value* lengths = source->input(1);
  if (!whole->fact.shape) return {};
  const int64_t axis = source->attributes.integer("axis", 0);
  const Dim& total = (*whole->fact.shape)[normalize_axis(axis, whole->fact.shape->size())];
  if (total.is_constant() && (lengths == nullptr || lengths->constant())) {
    const Tensor split = lengths != nullptr ? lengths->constant() : Tensor::scalar(int64_t{1});
    if (split.rank() == 0 && total.value() / kMostUnpacked > split.to_int()) return {};
    lengths = b.ints(part_lengths(total.value(), split));
  }
  const auto count = lengths != nullptr ? lengths->fact.concrete_shape() : std::nullopt;
  if (!count || count->size() != 1 || count->front() == 0 || count->front() > kMostUnpacked)
    return {};
  Values parts = b.op("Split", {whole, lengths}, {{"axis", axis}}, count->front());
  if (drops_axis(*source)) {
    for (Value*& part : parts) part = b.op("Squeeze", {part, b.ints({axis})});
  }
  return parts;
}

void expand_at(Builder& b) {
  if (!b.in(1)->constant()) return;
  const Values items = unpacked(b);
  const int64_t index = b.in(1)->constant().to_int();
  const int64_t size = std::ssize(items);
  if (index >= -size && index < size) b.replace(items[index < 0 ? index + size : index]);
}

void expand_length(Builder& b) {
  const Values items = unpacked(b);
  if (!items.empty()) b.replace(b.constant(Tensor::scalar<int64_t>(std::ssize(items))));
}

void expand_concat(Builder& b) {
  const int64_t axis = b.attributes.get<int64_t>("axis");
  Values items = unpacked(b);
  if (b.attributes.flag("new_axis")) {
    for (Value*& item : items) item = b.op("Unsqueeze", {item, b.ints({axis})});
  }
  if (!items.empty()) b.replace(b.op("Concat", items, {{"axis", axis}}));
}

void concat(Call& call) {
  std::vector<Tensor> items = sequence_in(call).items();
  require(!items.empty(), "its sequence is empty");
  const bool stacks = call.attributes.flag("new_axis");
  const size_t rank = items[0].rank() + (stacks ? 1 : 0);
  require(rank <= kMaxRank && is(items[0].dtype, Tensors), "it cannot join these items");
  const size_t axis = normalize_axis(call.attributes.get<int64_t>("axis"), rank);
  Shape shape;
  for (Tensor& item : items) {
    item.expect(items[0].dtype);
    require(item.rank() + (stacks ? 1 : 0) == rank, "its items differ in their number of axes");
    if (stacks) item.shape.insert(item.shape.begin() + static_cast<ptrdiff_t>(axis), 1);
    const int64_t total = checked_add(shape.empty() ? 0 : shape[axis], item.shape[axis]);
    shape = items[0].shape;
    shape[axis] = item.shape[axis];
    require(shape == item.shape, "cannot join shapes ", items[0].shape, " and ", item.shape,
            " on axis ", axis);
    shape[axis] = total;
  }
  const Tensor result = Tensor::empty(items[0].dtype, shape);
  Layout part = result.layout();
  for (const Tensor& item : items) {
    check_cancelled();
    part.shape = item.shape;
    StridedCopy(item.dtype, item.layout(), part)(item.data, result.data);
    part.offset += item.shape[axis] * part.strides[axis];
  }
  call.set(0, result);
}

// An optional is its value, or an absent tensor. So only an empty one is ever left to run.
void infer_optional(Inference& rule) {
  if (rule.has(0)) return;
  const Ints& type = rule.attributes.get<Ints>("type");
  const auto known = [](int64_t code) { return code >= 0 && code <= static_cast<int>(DType::Map); };
  require(type.size() == 2 && std::ranges::all_of(type, known), "its attribute type is no type");
  rule.out() = {
      .dtype = static_cast<DType>(type[0]), .item = static_cast<DType>(type[1]), .optional = true};
}

void expand_optional(Builder& b) {
  if (b.in(0) != nullptr) b.replace(b.in(0));
}

void infer_has_element(Inference& rule) {
  rule.out() = {DType::Bool, Dims{}};
  // Without a shape, it is not known yet whether the value will be there.
  if (rule.has(0) && !rule.in(0).shape) return;
  rule.out() = Fact::of(Tensor::scalar(rule.has(0) && rule.dtype(0) != DType::Undefined));
}

void infer_get_element(Inference& rule) {
  const Fact& input = rule.in(0);
  require(input.dtype != DType::Undefined || !input.shape, "its optional is empty");
  rule.out() = {.dtype = input.dtype, .shape = input.shape, .item = input.item};
}

const Operators registered{
    {.name = "SequenceEmpty", .inputs = {0}, .infer = infer_empty, .kernel = [](Call&) {}},
    {.name = "SequenceConstruct",
     .inputs = {1, kMany},
     .infer = infer_construct,
     .kernel = construct},
    {.name = "SequenceInsert",
     .inputs = {2, 3},
     .types = Containers,
     .infer = infer_insert,
     .kernel = insert},
    {.name = "SequenceErase",
     .inputs = {1, 2},
     .types = Containers,
     .infer = infer_erase,
     .kernel = erase},
    {.name = "SequenceAt",
     .inputs = {2},
     .types = Containers,
     .infer = infer_at,
     .kernel = at,
     .expand = expand_at},
    {.name = "SequenceLength",
     .types = Containers,
     .infer = infer_length,
     .kernel = length,
     .expand = expand_length},
    {.name = "SplitToSequence", .inputs = {1, 2}, .infer = infer_split, .kernel = split},
    {.name = "ConcatFromSequence",
     .types = Containers,
     .infer = [](Inference& rule) { rule.set_type(0, rule.in(0).item); },
     .kernel = concat,
     .expand = expand_concat},
    {.name = "Optional",
     .inputs = {0, 1},
     .types = Anything,
     .infer = infer_optional,
     .kernel = [](Call&) {},
     .expand = expand_optional},
    {.name = "OptionalHasElement", .inputs = {0, 1}, .types = Anything, .infer = infer_has_element},
    {.name = "OptionalGetElement",
     .types = Anything,
     .infer = infer_get_element,
     .view = [](Inference&, size_t, Layout&) { return true; }},
};

}  // namespace
}  // namespace graphkiln
