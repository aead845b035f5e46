#include "graph/dim.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"

namespace graphkiln {

// An atom is an unknown, or an operation that polynomials cannot express, named by a hash of its
// operands so that equal expressions meet. Odd atoms are never negative.
struct Dim::Term {
  std::vector<uint64_t> atoms;
  int64_t factor;
  bool operator==(const Term&) const = default;
};

namespace {

constexpr size_t kMostTerms = 8, kHighestDegree = 6;

uint64_t mix(uint64_t seed, uint64_t value) {
  const uint64_t bits = (seed * 0x9e3779b97f4a7c15U ^ value) * 0xd6e8feb86659fd93U;
  return (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93U + (bits >> 29);
}

uint64_t next_atom() {
  static std::atomic<uint64_t> last = 0;
  return last += 2;
}

}  // namespace

Dim Dim::unknown() { return normalized({{{next_atom() + 1}, 1}}); }
Dim Dim::unknown_integer() { return normalized({{{next_atom()}, 1}}); }

Dim::Terms Dim::terms() const { return terms_ ? *terms_ : Terms{{{}, value_}}; }

uint64_t Dim::hash() const {
  uint64_t result = 1;
  for (const Term& term : terms()) {
    result = mix(result + 1, term.factor);
    for (const uint64_t atom : term.atoms) result = mix(result, atom);
  }
  return result;
}

Dim Dim::opaque(char function, const Dim& a, const Dim& b, bool non_negative) {
  const uint64_t atom = mix(mix(function, a.hash()), b.hash());
  return normalized({{{atom << 1 | uint64_t{non_negative}}, 1}});
}

Dim Dim::normalized(Terms terms) {
  std::ranges::sort(terms, {}, &Term::atoms);
  Terms merged;
  for (Term& term : terms) {
    if (term.atoms.size() > kHighestDegree) return unknown_integer();
    if (merged.empty() || merged.back().atoms != term.atoms) {
      merged.push_back(std::move(term));
    } else if (__builtin_add_overflow(merged.back().factor, term.factor, &merged.back().factor)) {
      return unknown_integer();
    }
    if (merged.back().factor == 0) merged.pop_back();
  }
  if (merged.empty()) return 0;
  if (merged.back().atoms.empty()) return merged.back().factor;
  if (merged.size() > kMostTerms) return unknown_integer();
  Dim dim;
  dim.terms_ = std::make_shared<const Terms>(std::move(merged));
  return dim;
}

bool Dim::is_non_negative() const {
  if (is_constant()) return value_ >= 0;
  return std::ranges::all_of(*terms_, [](const Term& term) {
    return term.factor > 0 &&
           std::ranges::all_of(term.atoms, [](uint64_t a) { return a % 2 == 1; });
  });
}

bool operator==(const Dim& a, const Dim& b) {
  if (a.terms_ == b.terms_) return a.value_ == b.value_;
  return a.terms_ && b.terms_ && *a.terms_ == *b.terms_;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_add(a.value_, b.value_);
  Dim::Terms sum = a.terms();
  for (Dim::Term& term : b.terms()) sum.push_back(std::move(term));
  return Dim::normalized(std::move(sum));
}

Dim operator*(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return checked_multiply(a.value_, b.value_);
  Dim::Terms products;
  for (const Dim::Term& left : a.terms()) {
    for (Dim::Term& term : b.terms()) {
      if (__builtin_mul_overflow(left.factor, term.factor, &term.factor))
        return Dim::unknown_integer();
      term.atoms.insert(term.atoms.end(), left.atoms.begin(), left.atoms.end());
      std::ranges::sort(term.atoms);
      products.push_back(std::move(term));
    }
  }
  return Dim::normalized(std::move(products));
}

Dim operator/(const Dim& a, const Dim& b) {
  require(b != 0, "a size is divided by zero");
  if (b == -1) return a * b;
  if (a.is_constant() && b.is_constant()) {
    const bool rounds = a.value_ % b.value_ != 0 && (a.value_ < 0) != (b.value_ < 0);
    return a.value_ / b.value_ - (rounds ? 1 : 0);
  }
  if (a == b) return 1;
  const Dim::Terms divisors = b.terms();
  const Dim::Term& divisor = divisors[0];
  Dim::Terms quotient = a.terms();
  bool exact = divisors.size() == 1 && divisor.factor > 0;
  for (Dim::Term& term : quotient) {
    if (exact && term.atoms.empty() && b.is_constant()) {
      term.factor = (Dim(term.factor) / b).value_;
      continue;
    }
    exact = exact && term.factor % divisor.factor == 0 &&
            std::ranges::includes(term.atoms, divisor.atoms);
    if (!exact) return Dim::opaque('/', a, b, a.is_non_negative() && b.is_non_negative());
    term.factor /= divisor.factor;
    for (const uint64_t atom : divisor.atoms) term.atoms.erase(std::ranges::find(term.atoms, atom));
  }
  return Dim::normalized(std::move(quotient));
}

Dim min(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return std::min(a.value_, b.value_);
  if ((b - a).is_non_negative()) return a;
  if ((a - b).is_non_negative()) return b;
  const bool swap = a.hash() > b.hash();
  return Dim::opaque('<', swap ? b : a, swap ? a : b, a.is_non_negative() && b.is_non_negative());
}

std::optional<Dim> broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (differ(a, b)) return std::nullopt;
  if (a.is_constant() || b.is_constant()) return a.is_constant() ? a : b;
  const bool swap = a.hash() > b.hash();
  return Dim::opaque('b', swap ? b : a, swap ? a : b, true);
}

Dim unify(const Dim& a, const Dim& b, std::string_view what) {
  require(!differ(a, b), what, " must be equal, but are ", a, " and ", b);
  return b.is_constant() ? b : a;
}

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim& dim : dims) result = result * dim;
  return result;
}

Dims broadcast(const Dims& a, const Dims& b) {
  Dims result(std::max(a.size(), b.size()));
  for (size_t i = 1; i <= result.size(); ++i) {
    const auto dim =
        broadcast(i <= a.size() ? a[a.size() - i] : 1, i <= b.size() ? b[b.size() - i] : 1);
    if (!dim) fail("shapes ", a, " and ", b, " do not broadcast");
    result[result.size() - i] = *dim;
  }
  return result;
}

Dims unknown_dims(size_t rank) {
  Dims dims(rank);
  std::ranges::generate(dims, Dim::unknown);
  return dims;
}

std::optional<Ints> to_ints(const Dims& dims) {
  Ints values(dims.size());
  for (size_t i = 0; i < dims.size(); ++i) {
    if (!dims[i].is_constant()) return std::nullopt;
    values[i] = dims[i].value();
  }
  return values;
}

void append(std::string& text, const Dim& dim) {
  text += dim.is_constant() ? std::to_string(dim.value()) : "?";
}

void append(std::string& text, const Dims& dims) {
  text += '(';
  for (size_t i = 0; i < dims.size(); ++i) text += cat(i > 0 ? ", " : "", dims[i]);
  text += dims.size() == 1 ? ",)" : ")";
}

}  // namespace graphkiln
