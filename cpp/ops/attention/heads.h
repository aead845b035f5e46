#pragma once

#include "ops/support/builder_helpers.h"

// The steps that all attention operators share. Tensors with heads have the shape
// [batch, heads, sequence, head size], and masks broadcast to [batch, heads, queries, keys].
namespace graphkiln::heads {

// From and to [batch, sequence, heads * head size].
Value* split(Builder& b, Value* x, helpers::Size heads);
Value* merge(Builder& b, Value* x);

// Which keys each query may see.
class Mask {
 public:
  // `past` counts the keys ahead of the first query, in all or for each batch entry. Null means
  // none.
  Mask(Builder& b, Value* q, Value* k, Value* past) : b_(b), q_(q), k_(k), past_(past) {}

  // Each narrows what is seen, and does nothing if given null or a negative reach.
  void allow(Value* condition);
  void allow_first(Value* counts);
  void allow_from(Value* starts);
  void reach_back(int64_t keys);
  void reach_ahead(int64_t keys);

  // Zero where a key is seen and `hidden` elsewhere, plus `bias`. Null if there is nothing to add.
  Value* additive(double hidden, Value* bias) const;

 private:
  Value* per_entry(Value* numbers) const;
  Value* keys() const;
  Value* queries(int64_t shift) const;

  Builder& b_;
  Value *q_, *k_, *past_;
  Value* allowed_ = nullptr;
};

// The positions of the tokens of `x`, counted on from `first` in all or in each batch entry.
Value* positions_from(Builder& b, Value* x, Value* first);

// Rotates pairs among the first `size` elements of each head, or all if that is zero, by angles
// whose cosines and sines have the shape [batch, sequence, pairs].
Value* rotate(Builder& b, Value* x, Value* cos, Value* sin, helpers::Size size, bool interleaved);
// The same with angles looked up by position. The tables' width tells how much of a head turns.
Value* rotate_at(Builder& b, Value* x, Value* positions, Value* cos, Value* sin, bool interleaved);

}  // namespace graphkiln::heads
