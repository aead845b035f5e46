#include "onnx/proto.h"

#include <algorithm>

#include "base/flat_map.h"
#include "onnx/node_order.h"
#include "onnx/tensor_reader.h"
#include "onnx/wire.h"

// NOLINTBEGIN(bugprone-infinite-loop): it misreads a condition that declares its variable
namespace graphkiln {
namespace {

constexpr int kDeepestNesting = 64;
constexpr size_t kMostAttributes = 256;
constexpr int64_t kSpareZeros = 1 << 26, kZerosPerByte = 64;

std::string_view canonical_domain(std::string_view domain) {
  return domain == "ai.onnx" ? "" : domain;
}

void parse_shape(std::string_view message, ValueInfo& info) {
  auto& axes = info.shape.emplace();
  for (Fields shape(message); const uint32_t number = shape.next();) {
    if (number != 1) continue;
    ValueInfo::Axis& axis = axes.emplace_back();
    for (Fields dim(shape.bytes()); const uint32_t kind = dim.next();) {
      if (kind == 1) axis.size = dim.integer();
      if (kind == 2) axis.label = dim.bytes();
    }
  }
  require(axes.size() <= kMaxRank, "a value has more than ", kMaxRank, " axes");
}

void parse_type(std::string_view message, ValueInfo& info, int depth = 0) {
  require(depth < kDeepestNesting, "a type is nested too deeply");
  const auto note = [&](DType dtype) {
    if (info.item == DType::Undefined)
      (info.dtype == DType::Undefined ? info.dtype : info.item) = dtype;
  };
  for (Fields type(message); const uint32_t kind = type.next();) {
    const bool tensor = kind == 1 || kind == 8;
    if (!tensor && kind != 4 && kind != 5 && kind != 9) continue;
    if (kind == 4 || kind == 5) note(kind == 4 ? DType::Sequence : DType::Map);
    info.optional |= kind == 9;
    for (Fields part(type.bytes()); const uint32_t number = part.next();) {
      if (tensor) {
        if (number == 1 && part.integer() != 0) note(dtype_from_onnx(part.integer()));
        if (number == 2) parse_shape(part.bytes(), info);
      } else if (kind == 5 && number == 1) {
        info.key = dtype_from_onnx(part.integer());
      } else if (number == (kind == 5 ? 2 : 1)) {
        parse_type(part.bytes(), info, depth + 1);
      }
    }
  }
}

ValueInfo parse_value_info(std::string_view message) {
  ValueInfo info;
  for (Fields fields(message); const uint32_t number = fields.next();) {
    if (number == 1) info.name = fields.bytes();
    if (number == 2) parse_type(fields.bytes(), info);
  }
  return info;
}

// Old files do not state an attribute's type, so this decides only where no value is present.
Attribute empty_attribute(int64_t type) {
  switch (type) {
    case 1: return 0.0F;
    case 2: return int64_t{0};
    case 3: return std::string();
    case 6: return std::vector<float>();
    case 8: return std::vector<std::string>();
    default: return Ints();
  }
}

void parse_opset(std::string_view message, Opsets& opsets) {
  std::string_view domain;
  int64_t version = 0;
  for (Fields fields(message); const uint32_t number = fields.next();) {
    if (number == 1) domain = canonical_domain(fields.bytes());
    if (number == 2) version = fields.integer();
  }
  opsets[domain] = std::max(opsets[domain], version);
}

std::string qualified(std::string_view domain, std::string_view name) {
  return domain.empty() ? cat(name) : cat(domain, ".", name);
}

// Before IR version 4, every graph listed its constants among its inputs.
void drop_constant_inputs(GraphProto& graph) {
  FlatMap<std::string_view, bool> constants;
  for (const auto& initializer : graph.initializers) constants[initializer.first] = true;
  std::erase_if(graph.inputs, [&](const ValueInfo& info) { return constants.contains(info.name); });
}

class Parser {
 public:
  Parser(TensorReader& tensors, std::string_view file)
      : tensors_(tensors), spare_zeros_(kSpareZeros + kZerosPerByte * std::ssize(file)) {}

  GraphProto graph(std::string_view message) {
    require(++depth_ <= kDeepestNesting, "graphs are nested more than ", kDeepestNesting, " deep");
    GraphProto graph;
    FlatMap<std::string_view, bool> inputs;
    for (Fields fields(message); const uint32_t number = fields.next();) {
      switch (number) {
        case 1: graph.nodes.push_back(node(fields.bytes())); break;
        case 5:
          graph.initializers.emplace_back(tensor_name(fields.bytes()),
                                          tensors_.read(fields.bytes()));
          break;
        case 11:
          // The model's inputs go by name, so one that is listed again alike means nothing new.
          if (depth_ > 1 || inputs.emplace(fields.bytes(), true).second)
            graph.inputs.push_back(parse_value_info(fields.bytes()));
          break;
        case 12: graph.outputs.push_back(parse_value_info(fields.bytes())); break;
        case 15:
          graph.initializers.emplace_back(sparse_tensor_name(fields.bytes()),
                                          tensors_.read_sparse(fields.bytes(), spare_zeros_));
          break;
        default: break;
      }
    }
    if (lists_constants) drop_constant_inputs(graph);
    order_nodes(graph);
    --depth_;
    return graph;
  }

  FunctionProto function(std::string_view message) {
    FunctionProto function;
    GraphProto& graph = function.graph;
    std::string_view domain;
    for (Fields fields(message); const uint32_t number = fields.next();) {
      switch (number) {
        case 1: function.type = fields.bytes(); break;
        case 4: graph.inputs.emplace_back().name = fields.bytes(); break;
        case 5: graph.outputs.emplace_back().name = fields.bytes(); break;
        case 7: graph.nodes.push_back(node(fields.bytes())); break;
        case 9: parse_opset(fields.bytes(), function.opsets); break;
        case 10: domain = canonical_domain(fields.bytes()); break;
        case 11: function.defaults.push_back(attribute(fields.bytes())); break;
        case 13: function.overload = fields.bytes(); break;
        default: break;
      }
    }
    function.type = qualified(domain, function.type);
    order_nodes(graph);
    return function;
  }

  size_t node_count = 0;
  bool lists_constants = false;

 private:
  NodeProto node(std::string_view message) {
    ++node_count;
    NodeProto node;
    for (Fields fields(message); const uint32_t number = fields.next();) {
      switch (number) {
        case 1: node.inputs.push_back(fields.bytes()); break;
        case 2: node.outputs.push_back(fields.bytes()); break;
        case 3: node.name = fields.bytes(); break;
        case 4: node.type = fields.bytes(); break;
        case 5: node.attributes.push_back(attribute(fields.bytes())); break;
        case 7: node.domain = canonical_domain(fields.bytes()); break;
        case 8: node.overload = fields.bytes(); break;
        default: break;
      }
    }
    node.type = qualified(node.domain, node.type);
    if (node.attributes.size() > kMostAttributes)
      fail(describe(node), " has more than ", kMostAttributes, " attributes");
    for (const AttributeProto& attribute : node.attributes) {
      if (!attribute.body) continue;
      std::ranges::copy(attribute.body->free_names, std::back_inserter(node.captures));
    }
    std::ranges::sort(node.captures);
    node.captures.erase(std::ranges::unique(node.captures).begin(), node.captures.end());
    return node;
  }

  AttributeProto attribute(std::string_view message) {
    AttributeProto attribute{.message = message};
    int64_t type = 0;
    std::optional<Attribute> value;
    const auto list = [&]<class T>(std::vector<T> none) -> std::vector<T>& {
      if (!value || !std::holds_alternative<std::vector<T>>(*value)) value = std::move(none);
      return std::get<std::vector<T>>(*value);
    };
    for (Fields fields(message); const uint32_t number = fields.next();) {
      switch (number) {
        case 1: attribute.name = fields.bytes(); break;
        case 2: value = fields.real(); break;
        case 3: value = fields.integer(); break;
        case 4: value = std::string(fields.bytes()); break;
        case 5: value = tensors_.read(fields.bytes()); break;
        case 6: attribute.body = std::make_shared<GraphProto>(graph(fields.bytes())); break;
        case 7: fields.append_to(list(std::vector<float>())); break;
        case 8: fields.append_to(list(Ints())); break;
        case 9: list(std::vector<std::string>()).emplace_back(fields.bytes()); break;
        case 14: {
          ValueInfo info;
          parse_type(fields.bytes(), info);
          value = Ints{static_cast<int64_t>(info.dtype), static_cast<int64_t>(info.item)};
          break;
        }
        case 20: type = fields.integer(); break;
        case 21: attribute.reference = fields.bytes(); break;
        case 22: value = tensors_.read_sparse(fields.bytes(), spare_zeros_); break;
        default: break;
      }
    }
    attribute.value = value ? std::move(*value) : empty_attribute(type);
    return attribute;
  }

  TensorReader& tensors_;
  int64_t spare_zeros_;
  int depth_ = 0;
};

void parse_metadata(std::string_view message, std::map<std::string, std::string>& metadata) {
  std::string key;
  std::string value;
  for (Fields fields(message); const uint32_t number = fields.next();) {
    if (number <= 2) (number == 1 ? key : value) = fields.bytes();
  }
  metadata[key] = value;
}

}  // namespace

ModelProto parse_model(std::string_view message, TensorReader& tensors) {
  require(!message.empty(), "it is empty");
  ModelProto model;
  std::optional<std::string_view> graph;
  std::vector<std::string_view> functions;
  for (Fields fields(message); const uint32_t number = fields.next();) {
    switch (number) {
      case 1: model.ir_version = fields.integer(); break;
      case 7: graph = fields.bytes(); break;
      case 8: parse_opset(fields.bytes(), model.opsets); break;
      case 14: parse_metadata(fields.bytes(), model.metadata); break;
      case 25: functions.push_back(fields.bytes()); break;
      default: break;
    }
  }
  if (!graph) fail("it is not an ONNX model, or it is truncated: it holds no graph");
  require(!model.opsets.empty() || model.ir_version < 3, "it names no opset, and may be truncated");
  Parser parser(tensors, message);
  parser.lists_constants = model.ir_version < 4;
  model.graph = parser.graph(*graph);
  for (const std::string_view bytes : functions) {
    FunctionProto function = parser.function(bytes);
    const std::pair key(function.type, function.overload);
    const bool is_new = model.functions.emplace(key, std::move(function)).second;
    require(is_new, "the function ", quote(key.first), " is defined twice");
  }
  model.node_count = parser.node_count;
  return model;
}

FunctionProto parse_function(std::string_view message, TensorReader& tensors) {
  return Parser(tensors, message).function(message);
}

std::string describe(const NodeProto& node) {
  const std::string type = quote(node.type);
  const bool named = !node.name.empty() || node.outputs.empty();
  return cat(type.substr(1, type.size() - 2), " ", quote(named ? node.name : node.outputs[0]));
}

}  // namespace graphkiln
// NOLINTEND(bugprone-infinite-loop)
