#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/tensor/shape.h"

namespace graphkiln {

// A size: a constant, or a polynomial over unknowns in normal form. `==` means provably equal, so
// `!=` only means "not known to be equal"; use `differ` to prove a mismatch.
//
// A proof covers every run that is valid: one in which no node fails, and no arithmetic on sizes
// overflows 64 bits. Any size may be zero.
class Dim {
 public:
  Dim(int64_t value = 0) : value_(value) {}
  // A new unknown size, and a new unknown integer of either sign.
  static Dim unknown();
  static Dim unknown_integer();

  bool is_constant() const { return terms_ == nullptr; }
  int64_t value() const { return value_; }  // of a constant
  bool is_non_negative() const;
  bool is_positive() const;
  // Whether this is zero in every run in which `other` is.
  bool vanishes_with(const Dim& other) const;
  // Whether this equals `other` in every run in which `other` is not zero.
  bool equals_unless_zero(const Dim& other) const;
  // Whether this came from a division that fails if `other` is zero.
  bool rules_out_zero(const Dim& other) const;

  friend bool operator==(const Dim& a, const Dim& b);
  friend Dim operator+(const Dim& a, const Dim& b);
  friend Dim operator*(const Dim& a, const Dim& b);
  friend Dim operator-(const Dim& a, const Dim& b) { return a + b * -1; }
  // Rounds down.
  friend Dim operator/(const Dim& a, const Dim& b);
  friend Dim min(const Dim& a, const Dim& b);
  friend Dim max(const Dim& a, const Dim& b) { return a + b - min(a, b); }
  // The size that two sizes broadcast to, or nothing if they cannot.
  friend std::optional<Dim> broadcast(const Dim& a, const Dim& b);
  // The size `a`, or the size `b` if `a` turns out zero.
  friend Dim nonzero_or(const Dim& a, const Dim& b);

 private:
  struct Atom;
  struct Term;
  using Terms = std::vector<Term>;
  static Dim normalized(Terms terms);
  Terms terms() const;
  // Null unless this is one atom and no more.
  const Atom* atom() const;
  // An order of expressions, not of their values.
  std::strong_ordering compare(const Dim& other) const;

  int64_t value_ = 0;
  std::shared_ptr<const Terms> terms_;
};

using Dims = std::vector<Dim>;

inline bool differ(const Dim& a, const Dim& b) {
  return a.is_constant() && b.is_constant() && a.value() != b.value();
}
inline Dim ceil_div(const Dim& a, const Dim& b) { return (a + b - 1) / b; }

// The size of two axes that must be equal. `what` names them in the error.
Dim unify(const Dim& a, const Dim& b, std::string_view what);

Dim product(std::span<const Dim> dims);
Dims broadcast(const Dims& a, const Dims& b);
Dims unknown_dims(size_t rank);
inline Dims to_dims(const Ints& values) { return {values.begin(), values.end()}; }
std::optional<Ints> to_ints(const Dims& dims);

void append(std::string& text, const Dim& dim);
void append(std::string& text, const Dims& dims);

}  // namespace graphkiln
