#include "base/tensor/sequence.h"

#include <span>

#include "base/system/cancellation.h"

namespace graphkiln {

struct Sequence::Node {
  std::shared_ptr<const Node> left;
  std::shared_ptr<const Tensor> item;
  std::shared_ptr<const Node> right;
  int64_t size;
};

namespace {

using Tree = std::shared_ptr<const Sequence::Node>;
using Item = std::shared_ptr<const Tensor>;

constexpr int64_t kLongestTail = 32;

int64_t items_in(const Tree& tree) { return tree ? tree->size : 0; }
int64_t weight(const Tree& tree) { return items_in(tree) + 1; }

Tree joined(Tree left, Item item, Tree right) {
  const int64_t size = items_in(left) + 1 + items_in(right);
  return std::make_shared<const Sequence::Node>(
      Sequence::Node{std::move(left), std::move(item), std::move(right), size});
}

// Joins the sides of a weight-balanced tree after one has gained or lost an item. Neither may weigh
// over three times the other, and a double rotation is due if the inner grandchild weighs twice the
// outer.
Tree balanced(Tree left, Item item, Tree right) {
  if (weight(right) > 3 * weight(left)) {
    const auto& [inner, top, outer, size] = *right;
    if (weight(inner) < 2 * weight(outer)) return joined(joined(left, item, inner), top, outer);
    return joined(joined(left, item, inner->left), inner->item, joined(inner->right, top, outer));
  }
  if (weight(left) > 3 * weight(right)) {
    const auto& [outer, top, inner, size] = *left;
    if (weight(inner) < 2 * weight(outer)) return joined(outer, top, joined(inner, item, right));
    return joined(joined(outer, top, inner->left), inner->item, joined(inner->right, item, right));
  }
  return joined(std::move(left), std::move(item), std::move(right));
}

// Joins trees of any sizes.
Tree linked(const Tree& left, const Item& item, const Tree& right) {
  if (weight(left) > 3 * weight(right))
    return balanced(left->left, left->item, linked(left->right, item, right));
  if (weight(right) > 3 * weight(left))
    return balanced(linked(left, item, right->left), right->item, right->right);
  return joined(left, item, right);
}

Tree built(std::span<Tensor> items) {
  if (items.empty()) return nullptr;
  check_cancelled_before(std::ssize(items));
  const size_t middle = items.size() / 2;
  return joined(built(items.first(middle)),
                std::make_shared<const Tensor>(std::move(items[middle])),
                built(items.subspan(middle + 1)));
}

const Item& item_at(const Tree& tree, int64_t position) {
  const int64_t before = items_in(tree->left);
  if (position == before) return tree->item;
  return position < before ? item_at(tree->left, position)
                           : item_at(tree->right, position - before - 1);
}

Tree inserted(const Tree& tree, int64_t position, Item added) {
  if (!tree) return joined(nullptr, std::move(added), nullptr);
  const auto& [left, item, right, size] = *tree;
  const int64_t before = items_in(left);
  if (position <= before) return balanced(inserted(left, position, std::move(added)), item, right);
  return balanced(left, item, inserted(right, position - before - 1, std::move(added)));
}

Tree erased(const Tree& tree, int64_t position) {
  const auto& [left, item, right, size] = *tree;
  const int64_t before = items_in(left);
  if (position < before) return balanced(erased(left, position), item, right);
  if (position > before) return balanced(left, item, erased(right, position - before - 1));
  return right ? balanced(left, item_at(right, 0), erased(right, 0)) : left;
}

void collect(const Tree& tree, std::vector<Tensor>& items) {
  if (!tree) return;
  collect(tree->left, items);
  items.push_back(*tree->item);
  collect(tree->right, items);
}

}  // namespace

Sequence::Sequence(std::vector<Tensor> items) : head_(built(items)) {}

Sequence& Sequence::in(const Tensor& tensor) {
  tensor.expect(DType::Sequence);
  return *static_cast<Sequence*>(tensor.data);
}

int64_t Sequence::size() const { return items_in(head_) + items_in(tail_); }

const Tensor& Sequence::operator[](int64_t position) const {
  const int64_t in_tail = position - items_in(head_);
  return *(in_tail < 0 ? item_at(head_, position) : item_at(tail_, in_tail));
}

std::vector<Tensor> Sequence::items() const {
  std::vector<Tensor> items;
  items.reserve(size());
  collect(head_, items);
  collect(tail_, items);
  return items;
}

Sequence Sequence::with(int64_t position, Tensor item) const {
  Item added = std::make_shared<const Tensor>(std::move(item));
  const int64_t in_tail = position - items_in(head_);
  Sequence result = *this;
  if (in_tail < 0) {
    result.head_ = inserted(head_, position, std::move(added));
    return result;
  }
  result.tail_ = inserted(tail_, in_tail, std::move(added));
  if (result.tail_->size > kLongestTail) {
    result.head_ = linked(head_, item_at(result.tail_, 0), erased(result.tail_, 0));
    result.tail_ = nullptr;
  }
  return result;
}

Sequence Sequence::without(int64_t position) const {
  const int64_t in_tail = position - items_in(head_);
  Sequence result = *this;
  if (in_tail < 0) {
    result.head_ = erased(head_, position);
  } else {
    result.tail_ = erased(tail_, in_tail);
  }
  return result;
}

}  // namespace graphkiln
