// Operators that exchange tensors between processes, under InfiniTensor's names.

#include "ops/control/collectives.h"

#include "ops/core/builder.h"
#include "ops/core/call.h"
#include "ops/core/inference.h"

namespace graphkiln {
namespace {

constexpr int kPlain = Numbers | Bools | Complexes;

Transport current_transport = nullptr;

int64_t transfer(const Call& call) {
  if (current_transport == nullptr) unsupported("this program has no transport between processes");
  return current_transport(call);
}

void exchange(Call& call) { transfer(call); }

void average(Call& call) {
  const int64_t ranks = transfer(call);
  dispatch_numbers(call.out().dtype, [&]<class T>() {
    for (T& sum : call.out().span<T>()) sum /= static_cast<T>(ranks);
  });
}

void check_ranks(const Inference& rule, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names)
    require(rule.attributes.integer(name, 0) >= 0, "its ", name, " is negative");
}

void check_route(const Inference& rule) {
  check_ranks(rule, {"source", "destination"});
  require(rule.attributes.integer("source", 0) != rule.attributes.integer("destination", 0),
          "its source and destination are the same rank");
}

void infer_from_root(Inference& rule) {
  check_ranks(rule, {"root"});
  rule.set_shape(rule.shape(0));
}

// `sizes` gives each rank's length along `axis`, for parts that are not all alike.
void infer_all_gather(Inference& rule) {
  const Ints sizes = rule.attributes.ints("sizes", {});
  require(sizes.empty() || sizes.size() == rule.output_count(), "it needs one size per output");
  Dims shape = rule.shape(0);
  for (size_t i = 0; i < rule.output_count(); ++i) {
    if (!sizes.empty()) shape[rule.axis(0)] = sizes[i];
    rule.set_shape(i, shape);
  }
}

void infer_send(Inference& rule) {
  check_route(rule);
  rule.set_type(0, DType::Bool);
  rule.set_shape({});
}

// Models give Send no result, but only a node with one is run.
void give_send_a_result(Builder& b) {
  if (b.node.outputs.empty()) b.op("Send", {b.in(0)}, b.attributes);
}

void send(Call& call) {
  if (call.in(0).count() > 0) transfer(call);  // an empty Recv does not run either
  *call.out().as<bool>() = true;
}

void infer_receive(Inference& rule) {
  check_route(rule);
  const DType dtype = dtype_from_onnx(rule.attributes.get<int64_t>("dataType"));
  require(is(dtype, kPlain), "it cannot receive ", dtype, " elements");
  rule.set_type(0, dtype);
  rule.set_shape(to_dims(rule.attributes.get<Ints>("shape")));
}

Op all_reduce(std::string_view name, void (*kernel)(Call&) = exchange) {
  return {.name = name,
          .types = Numbers,
          .flags = Widens | Random,
          .infer = infer_same_shape,
          .kernel = kernel};
}

const Operators registered{
    all_reduce("AllReduceSum"),
    all_reduce("AllReduceProd"),
    all_reduce("AllReduceMin"),
    all_reduce("AllReduceMax"),
    all_reduce("AllReduceAvg", average),
    {.name = "AllGather",
     .outputs = {1, kMany},
     .types = kPlain,
     .flags = Random,
     .infer = infer_all_gather,
     .kernel = exchange},
    {.name = "Broadcast",
     .types = kPlain,
     .flags = Random,
     .infer = infer_from_root,
     .kernel = exchange},
    {.name = "Send",
     .outputs = {0, 1},
     .types = kPlain,
     .flags = Random,
     .infer = infer_send,
     .kernel = send,
     .expand = give_send_a_result},
    {.name = "Recv", .inputs = {0}, .flags = Random, .infer = infer_receive, .kernel = exchange},
};

}  // namespace

void set_transport(Transport transport) { current_transport = transport; }

}  // namespace graphkiln
