#include "optimizer/engine/pattern.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace graphkiln {
namespace {

bool take(std::string_view& text, char symbol) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  if (!text.starts_with(symbol)) return false;
  text.remove_prefix(1);
  return true;
}

std::string take_word(std::string_view& text) {
  std::string word(text.substr(0, text.find_first_of(" (),:?*")));
  text.remove_prefix(word.size());
  return word;
}

// One number that does not raise its user's rank by broadcasting.
bool is_scalar(const Value& value, const Node* user) {
  const Tensor& constant = value.constant();
  if (!constant || constant.count() != 1 || !is(constant.dtype, Numbers)) return false;
  return constant.rank() == 0 || std::ranges::any_of(user->inputs, [&](const Value* other) {
           return other != nullptr && other != &value && other->fact.shape &&
                  other->fact.shape->size() >= constant.rank();
         });
}

}  // namespace

Value* Match::operator[](std::string_view name) const {
  const auto found = std::ranges::find(names_, name, &decltype(names_)::value_type::first);
  return found != names_.end() ? found->second : nullptr;
}

bool Match::has_ranks() const {
  return std::ranges::all_of(names_, [](const auto& named) {
    return named.second == nullptr || named.second->fact.shape;
  });
}

bool Match::is_closed() const {
  const auto inside = [&](const Node* user) { return std::ranges::count(nodes_, user) > 0; };
  return std::all_of(nodes_.begin() + 1, nodes_.end(), [&](const Node* node) {
    return node->output()->exposures == 0 && std::ranges::all_of(node->output()->users, inside);
  });
}

Pattern::Pattern(std::string_view text) {
  parse(text);
  require(text.empty() && kind_ == Kind::Operator, "a pattern is malformed at ", quote(text));
}

void Pattern::parse(std::string_view& text) {
  if (take(text, '#')) kind_ = Kind::Scalar;
  if (take(text, '$')) kind_ = Kind::Constant;
  name_ = take_word(text);
  require(!name_.empty(), "a pattern is malformed at ", quote(text));
  if (take(text, '?')) kind_ = Kind::Optional;
  if (take(text, ':')) type_ = take_word(text);
  many_outputs_ = take(text, '*');
  if (take(text, '(')) {
    kind_ = Kind::Operator;
    if (type_.empty()) type_.swap(name_);
    do {
      operands_.push_back(Pattern());
      operands_.back().parse(text);
    } while (take(text, ','));
    require(take(text, ')'), "a pattern is malformed at ", quote(text));
  } else if (name_[0] == '-' || (name_[0] >= '0' && name_[0] <= '9')) {
    kind_ = Kind::Number;
    std::from_chars(name_.data(), name_.data() + name_.size(), number_);
    name_.clear();
  }
}

bool Pattern::admits(const Value* value, const Node* user) const {
  if (value == nullptr) return kind_ == Kind::Optional;
  switch (kind_) {
    case Kind::Constant: return static_cast<bool>(value->constant());
    case Kind::Scalar: return is_scalar(*value, user);
    case Kind::Number: {
      // Whole numbers are exact; exporters round the others in different ways.
      const double slack = number_ == std::round(number_) ? 0 : 2e-6 * std::abs(number_);
      return is_scalar(*value, user) && std::abs(value->constant().to_double() - number_) <= slack;
    }
    case Kind::Operator: {
      const Node* node = value->producer;
      return node != nullptr && node->type == type_ &&
             (node->outputs.size() == 1 || many_outputs_) &&
             node->inputs.size() <= operands_.size() && !node->attributes.has(kReserved);
    }
    default: return true;
  }
}

bool Pattern::match(Value* value, FunctionRef<bool(const Match&)> accept) const {
  Match found;
  return match(value, nullptr, found, [&] { return accept(found); });
}

bool Pattern::match(Value* value, const Node* user, Match& found, Next next) const {
  if (!admits(value, user)) return false;
  if (const Value* bound = name_.empty() ? nullptr : found[name_]) return bound == value && next();
  found.names_.emplace_back(name_, value);
  if (kind_ == Kind::Operator) {
    const Node& node = *found.nodes_.emplace_back(value->producer);
    const bool commutes = type_ == "Add" || type_ == "Mul";
    if (match_operands(node, 0, false, found, next)) return true;
    if (commutes && match_operands(node, 0, true, found, next)) return true;
    found.nodes_.pop_back();
  } else if (next()) {
    return true;
  }
  found.names_.pop_back();
  return false;
}

bool Pattern::match_operands(const Node& node, size_t index, bool swapped, Match& found,
                             Next next) const {
  if (index == operands_.size()) return next();
  return operands_[index].match(node.input(swapped ? 1 - index : index), &node, found, [&] {
    return match_operands(node, index + 1, swapped, found, next);
  });
}

}  // namespace graphkiln
