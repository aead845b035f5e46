#include "onnx/attribute_check.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <numeric>

#include "onnx/attribute_table.h"
#include "onnx/upgrade.h"
#include "ops/core/custom_ops.h"

namespace graphkiln {
namespace {

constexpr size_t kLongestCompared = 64;

// In the order of `Attribute`'s alternatives.
constexpr std::string_view kTypeLetters = "ifstIFS";
constexpr std::array kTypeNames{
    "an integer",         "a float",          "a string",         "a tensor",
    "a list of integers", "a list of floats", "a list of strings"};

struct Formal {
  std::string_view name;
  int64_t since, until;  // zero if there is no such bound
  size_t type;           // npos for a graph, or if it differs between opsets

  bool is_in(int64_t version) const {
    return (since == 0 || version >= since) && (until == 0 || version < until);
  }
};

using Formals = std::vector<Formal>;

int64_t number_after(std::string_view word, char mark) {
  int64_t number = 0;
  if (const size_t place = word.find(mark); place != std::string_view::npos)
    std::from_chars(word.data() + place + 1, word.data() + word.size(), number);
  return number;
}

// Nothing for an operator that the table does not cover: a user's, a backend's or an unknown one.
std::optional<Formals> formals_of(std::string_view type) {
  const auto table = attribute_table();
  const auto row = std::ranges::lower_bound(table, type, {}, &AttributeRow::type);
  const bool listed = row != table.end() && row->type == type;
  const Op* op = find_op(type);
  if (op != nullptr ? is_custom(*op) || type.starts_with("graphkiln.") : !listed)
    return std::nullopt;
  Formals formals;
  for (std::string_view rest = listed ? row->attributes : ""; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    const bool has_type = word.find(':') != std::string_view::npos;
    formals.push_back({word.substr(0, word.find_first_of("<>:")), number_after(word, '='),
                       number_after(word, '<'), kTypeLetters.find(has_type ? word.back() : ':')});
  }
  return formals;
}

const Formal* find(const Formals& formals, std::string_view name) {
  const auto found = std::ranges::find(formals, name, &Formal::name);
  return found != formals.end() ? &*found : nullptr;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::string advice(std::string_view type, int64_t version, std::string_view name, Formals formals) {
  if (const Formal* other = find(formals, name)) {
    if (version < other->since) return cat("that came with opset ", other->since);
    return cat(became_input(type, name) ? "that became an input" : "that was removed", " in opset ",
               other->until);
  }
  std::erase_if(formals, [&](const Formal& formal) { return !formal.is_in(version); });
  if (formals.empty()) return "it takes none";
  const Formal nearest = std::ranges::min(formals, {}, [&](const Formal& formal) {
    return edit_distance(name.substr(0, kLongestCompared), formal.name);
  });
  return cat("the nearest is ", quote(nearest.name));
}

// InfiniTensor gives it these attributes in any opset.
bool is_all_reduce(std::string_view type, const Arguments& arguments) {
  return type == "ReduceSum" && arguments.contains("communicator");
}

}  // namespace

void check_attributes(std::string_view type, int64_t version, const Arguments& arguments) {
  if (arguments.empty() || is_all_reduce(type, arguments)) return;
  const std::optional<Formals> formals = formals_of(type);
  if (!formals || find(*formals, "*") != nullptr) return;
  for (const auto& [name, attribute] : arguments) {
    const Formal* formal = find(*formals, name);
    if (formal != nullptr && formal->is_in(version)) {
      if (formal->type == std::string_view::npos || formal->type == attribute->value.index())
        continue;
      fail("attribute ", quote(name), " has the wrong type: it must be ",
           kTypeNames.at(formal->type));
    }
    // The standard leaves names with two leading underscores to tools.
    if (formal == nullptr && name.starts_with("__")) continue;
    const Op* op = find_op(type);
    const bool is_stray_graph = attribute->body && op != nullptr && op->enter == nullptr;
    fail("it has no attribute ", quote(name), " in opset ", version, ": ",
         is_stray_graph ? "it takes no graph" : advice(type, version, name, *formals));
  }
}

void drop_strays(std::string_view type, Arguments& arguments) {
  if (arguments.empty() || is_all_reduce(type, arguments)) return;
  if (const std::optional<Formals> formals = formals_of(type))
    std::erase_if(arguments, [&](const auto& entry) { return !find(*formals, entry.first); });
}

}  // namespace graphkiln
