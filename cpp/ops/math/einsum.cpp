// Einsum, as transposes, sums and matrix products. Only taking a diagonal remains an Einsum.

#include <array>
#include <numeric>

#include "base/function_ref.h"
#include "ops/core/inference.h"
#include "ops/support/builder_helpers.h"

namespace graphkiln {
namespace {

// One character for each axis: a letter, or for the axes of an ellipsis their distance from its
// end.
using Labels = std::string;

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }
bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

Labels filtered(Labels labels, const Labels& others, bool among) {
  std::erase_if(labels, [&](char label) { return has(others, label) != among; });
  return labels;
}
Labels common(const Labels& labels, const Labels& others) { return filtered(labels, others, true); }
Labels without(const Labels& labels, const Labels& others) {
  return filtered(labels, others, false);
}

Labels distinct(const Labels& labels) {
  Labels result;
  for (const char label : labels) {
    if (!has(result, label)) result += label;
  }
  return result;
}

Ints positions(const Labels& labels, const Labels& within) {
  Ints result;
  for (const char label : labels) result.push_back(static_cast<int64_t>(within.find(label)));
  return result;
}

// A term, with `hidden` axes in place of its ellipsis.
Labels labels_of(std::string_view term, size_t hidden) {
  Labels labels(term);
  const size_t dots = labels.find("...");
  if (dots != Labels::npos) labels.erase(dots, 3);
  require(std::ranges::all_of(labels, is_letter), "the term ", quote(term), " is malformed");
  for (size_t i = 1; dots != Labels::npos && i <= hidden; ++i)
    labels.insert(dots, 1, static_cast<char>(i));
  return labels;
}

struct Equation {
  std::vector<Labels> inputs;
  Labels output;

  // `rank_of` is asked only about the inputs that have an ellipsis.
  Equation(const Node& node, FunctionRef<size_t(size_t)> rank_of) {
    std::string text = node.attributes.get<std::string>("equation");
    std::erase(text, ' ');
    const size_t arrow = text.find("->");
    const std::string terms = text.substr(0, arrow) + ',';
    require(std::ranges::count(terms, ',') == std::ssize(node.inputs), "the equation ", quote(text),
            " is not for ", node.inputs.size(), " inputs");
    size_t most_hidden = 0;
    for (size_t start = 0; start < terms.size(); start = terms.find(',', start) + 1) {
      const std::string term = terms.substr(start, terms.find(',', start) - start);
      const size_t letters = labels_of(term, 0).size();
      const size_t hidden =
          has(term, '.') ? std::max(rank_of(inputs.size()), letters) - letters : 0;
      require(letters <= kMaxRank, "a term has more than ", kMaxRank, " axes");
      inputs.push_back(labels_of(term, hidden));
      most_hidden = std::max(most_hidden, hidden);
    }
    output = labels_of(arrow != Labels::npos ? text.substr(arrow + 2) : "..." + lone_letters(terms),
                       most_hidden);
    require(distinct(output) == output && without(output, inputs_from(0)).empty(), "the output of ",
            quote(text), " repeats a letter, or has one that no input has");
  }

  Labels inputs_from(size_t first) const {
    return std::accumulate(inputs.begin() + static_cast<ptrdiff_t>(first), inputs.end(), Labels{});
  }

  bool only_takes_diagonal() const {
    return inputs.size() == 1 && output != inputs[0] && output == distinct(inputs[0]);
  }

  static Labels lone_letters(const std::string& terms) {
    Labels letters;
    for (char c = 'A'; c <= 'z'; ++c) {
      if (is_letter(c) && std::ranges::count(terms, c) == 1) letters += c;
    }
    return letters;
  }
};

void infer_einsum(Inference& rule) {
  const Equation equation(rule.node, [&](size_t input) { return rule.rank(input); });
  std::array<Dim, 128> sizes;
  sizes.fill(1);
  for (size_t input = 0; input < rule.input_count(); ++input) {
    rule.expect_same_types(0, input);
    const Labels& labels = equation.inputs[input];
    const Dims& shape = rule.shape(input, labels.size());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      unify(shape[axis], shape[labels.find(labels[axis])], "the sides of a diagonal");
      Dim& size = sizes.at(labels[axis]);
      const auto both = broadcast(size, shape[axis]);
      if (!both)
        fail("axis ", axis, " of its input ", input, " has size ", shape[axis], " instead of ",
             size);
      size = *both;
    }
  }
  // Other equations get no shape, lest constants be folded through the view before `expand` runs.
  if (!equation.only_takes_diagonal()) return;
  Dims shape;
  for (const char label : equation.output) shape.push_back(sizes.at(label));
  rule.set_shape(std::move(shape));
}

bool view_diagonal(Inference& rule, size_t, Layout& layout) {
  const Equation equation(rule.node, [&](size_t) { return layout.rank(); });
  const size_t rank = equation.output.size();
  Layout diagonal{Shape(rank), Ints(rank), layout.offset};
  for (size_t axis = 0; const int64_t target : positions(equation.inputs[0], equation.output)) {
    diagonal.shape[target] = layout.shape[axis];
    diagonal.strides[target] += layout.strides[axis++];
  }
  layout = std::move(diagonal);
  return true;
}

struct Operand {
  Value* value;
  Labels labels;
};

class Contraction {
 public:
  explicit Contraction(Builder& builder) : b_(builder) {}

  Operand diagonal(const Operand& x) {
    const Labels labels = distinct(x.labels);
    if (labels == x.labels) return x;
    const auto spelled = [&](const Labels& some) {
      std::string letters;
      for (const int64_t i : positions(some, labels))
        letters += static_cast<char>(i < 26 ? 'a' + i : 'A' + i - 26);
      return letters;
    };
    return {b_.op("Einsum", {x.value}, {{"equation", spelled(x.labels) + "->" + spelled(labels)}}),
            labels};
  }

  // Sums over the axes that are not `needed`.
  Operand summed(const Operand& x, const Labels& needed) {
    const Ints axes = positions(without(x.labels, needed), x.labels);
    if (axes.empty()) return x;
    return {b_.op("ReduceSum", {x.value, b_.ints(axes)}, {{"keepdims", int64_t{0}}}),
            common(x.labels, needed)};
  }

  // With its axes in this order, and of size one where it has none.
  Value* arranged(const Operand& x, const Labels& order) {
    const Ints permutation = positions(common(order, x.labels), x.labels);
    const Ints added = positions(without(order, x.labels), order);
    Value* value = x.value;
    if (!std::ranges::is_sorted(permutation))
      value = b_.op("Transpose", {value}, {{"perm", permutation}});
    return added.empty() ? value : b_.op("Unsqueeze", {value, b_.ints(added)});
  }

  // Multiplies, and sums over the shared axes that are not `needed`.
  Operand product(Operand x, Operand y, const Labels& needed) {
    const Labels batch = common(common(x.labels, y.labels), needed);
    const Labels inner = without(common(x.labels, y.labels), needed);
    const Labels rows = without(x.labels, y.labels);
    const Labels columns = without(y.labels, x.labels);
    const Labels result = batch + rows + columns;
    if (inner.empty()) return {b_.op("Mul", {arranged(x, result), arranged(y, result)}), result};
    x = stretched(x, y, inner);
    y = stretched(y, x, inner);
    Value* value =
        b_.op("MatMul", {matrices(x, batch, rows, inner), matrices(y, batch, inner, columns)});
    if (rows.size() == 1 && columns.size() == 1) return {value, result};
    const Operand batches{value, batch};
    return {reshaped(value, {sizes(batches, batch), sizes(x, rows), sizes(y, columns)}), result};
  }

 private:
  Value* sizes(const Operand& x, const Labels& labels) {
    return b_.op("Gather", {b_.op("Shape", {x.value}), b_.ints(positions(labels, x.labels))});
  }

  Value* joined(const Values& parts) { return b_.op("Concat", parts, {{"axis", int64_t{0}}}); }

  Value* reshaped(Value* value, const Values& parts) {
    return b_.op("Reshape", {value, joined(parts)}, {{"allowzero", int64_t{1}}});
  }

  // Broadcasts the `inner` axes that may be shorter than the other operand's.
  Operand stretched(const Operand& x, const Operand& other, const Labels& inner) {
    const auto size = [](const Operand& operand, char label) {
      const auto& shape = operand.value->fact.shape;
      return shape ? (*shape)[operand.labels.find(label)] : Dim::unknown();
    };
    const auto may_stretch = [&](char label) {
      return has(inner, label) && !differ(size(x, label), 1) &&
             size(x, label) != size(other, label);
    };
    if (std::ranges::none_of(x.labels, may_stretch)) return x;
    Values shape;
    for (const char label : x.labels)
      shape.push_back(may_stretch(label) ? sizes(other, Labels(1, label)) : b_.ints({1}));
    return {b_.op("Expand", {x.value, joined(shape)}), x.labels};
  }

  Value* matrices(const Operand& x, const Labels& batch, const Labels& rows,
                  const Labels& columns) {
    Value* value = arranged(x, batch + rows + columns);
    if (rows.size() == 1 && columns.size() == 1) return value;
    const auto count = [&](const Labels& labels) {
      return b_.op("ReduceProd", {sizes(x, labels)});
    };
    return reshaped(value, {sizes(x, batch), count(rows), count(columns)});
  }

  Builder& b_;
};

// Two operands at a time, so that the possible ranks of many do not multiply.
Value* in_pairs(Builder& b) {
  const Equation letters(b.node, [](size_t) { return size_t{0}; });
  const auto& text = b.attributes.get<std::string>("equation");
  const size_t arrow = std::min(text.find('-'), text.size());
  const std::string output = arrow < text.size() ? text.substr(arrow) : "->..." + letters.output;
  std::vector<std::string> terms(1);
  for (const char c : text.substr(0, arrow)) {
    if (c == ',') {
      terms.emplace_back();
    } else {
      terms.back() += c;
    }
  }
  Value* result = b.in(0);
  std::string term = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string equation = cat(term, ",", terms[i]);
    term = "..." + common(distinct(equation), letters.inputs_from(i + 1) + letters.output);
    equation += i + 1 < terms.size() ? "->" + term : output;
    result = b.op("Einsum", {result, b.in(i)}, {{"equation", equation}});
  }
  return result;
}

void expand_einsum(Builder& b) {
  const auto lacks_rank = [](const Value* x) { return x != nullptr && !x->fact.shape; };
  if (std::ranges::count_if(b.node.inputs, lacks_rank) > 2) return b.replace(in_pairs(b));
  const Equation equation(b.node, [&](size_t input) { return Builder::shape(b.in(input)).size(); });
  if (equation.only_takes_diagonal()) return;
  Contraction contraction(b);
  Operand result{};
  for (size_t input = 0; input < equation.inputs.size(); ++input) {
    // The shape rule stops at the first operand of unknown rank.
    helpers::expect_rank(b.in(input), equation.inputs[input].size(), cat("input ", input));
    const Labels needed = equation.inputs_from(input + 1) + equation.output;
    const Operand next = contraction.summed(
        contraction.diagonal({b.in(input), equation.inputs[input]}), needed + result.labels);
    result = input == 0 ? next : contraction.product(result, next, needed);
  }
  b.replace(contraction.arranged(result, equation.output));
}

const Operators registered{
    {.name = "Einsum",
     .inputs = {1, kMany},
     .types = Numbers,
     .infer = infer_einsum,
     .view = view_diagonal,
     .expand = expand_einsum},
};

}  // namespace
}  // namespace graphkiln
