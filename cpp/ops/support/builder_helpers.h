#pragma once

#include "ops/core/builder.h"

// Phrases for expansions that must work on symbolic shapes. A size is a one-element int64 vector;
// arithmetic on sizes folds at load or at bind, and costs nothing in a run.
namespace graphkiln::helpers {

// A size, given as a number or as a value.
struct Size {
  Size(int64_t number) : number(number) {}
  Size(int number) : number(number) {}
  Size(Value* value) : value(value) {}
  Value* in(Builder& b) const { return value != nullptr ? value : b.ints({number}); }

  int64_t number = 0;
  Value* value = nullptr;
};

inline size_t rank_of(const Value* x) { return Builder::shape(x).size(); }
// Fails unless `x`, which `name` describes, has this rank or an unknown one.
void expect_rank(const Value* x, size_t rank, std::string_view name);
// A required attribute that counts something.
int64_t count_attribute(const Builder& b, std::string_view name);

Value* length(Builder& b, Value* x, int64_t axis);
// Applies a binary operator to int64 values.
Value* compute(Builder& b, const char* type, Size left, Size right);
Value* reshape(Builder& b, Value* x, std::initializer_list<Size> shape);
Value* unsqueeze(Builder& b, Value* x, const Ints& axes);
Value* transpose(Builder& b, Value* x, const Ints& permutation);
Value* slice(Builder& b, Value* x, int64_t axis, Size begin, Size end, int64_t step = 1);
Value* concat(Builder& b, Values parts, int64_t axis);
// Lengthens an axis that is shorter than `size` with `fill`.
Value* pad_to(Builder& b, Value* x, int64_t axis, Size size, double fill);
// 0, 1, ... `count` - 1.
Value* count_up(Builder& b, Size count);

// These leave `x` as it is if `term` is null, or `factor` is one.
Value* plus(Builder& b, Value* x, Value* term);
Value* times(Builder& b, Value* x, double factor);

// Refuse an option by its name.
void refuse_input(const Builder& b, size_t input, std::string_view name);
void refuse_flag(const Builder& b, std::string_view name);

}  // namespace graphkiln::helpers
