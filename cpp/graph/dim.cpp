#include "graph/dim.h"

#include <algorithm>
#include <atomic>
#include <tuple>

#include "base/error.h"

namespace graphkiln {
namespace {

// Larger expressions become new unknowns, which bounds the time and the stack that a proof takes.
constexpr size_t kMostTerms = 8, kHighestDegree = 6;
constexpr int kMostAtoms = 256;
// A run would wrap the product of a size and a larger factor, which symbols cannot do.
constexpr int64_t kLargestFactor = INT32_MAX;

enum class Function : uint8_t { Unknown, Quotient, Min, Broadcast, NonzeroOr };
// Each says more than the one before.
enum class Sign : uint8_t { Any, NonNegative, Positive };

Sign sign_of(const Dim& dim) {
  if (!dim.is_non_negative()) return Sign::Any;
  return dim.is_positive() ? Sign::Positive : Sign::NonNegative;
}

}  // namespace

// An unknown, or a function of two sizes that polynomials cannot express.
struct Dim::Atom {
  Function function;
  Sign sign;
  int size = 1;         // how many atoms it takes to write this one out
  uint64_t serial = 0;  // of an unknown
  Dim a, b;

  static Dim unknown(Sign sign);
  static Dim of(Function function, const Dim& a, const Dim& b, Sign sign);
  static Dim commutative(Function function, const Dim& a, const Dim& b, Sign sign) {
    return std::is_lt(a.compare(b)) ? of(function, a, b, sign) : of(function, b, a, sign);
  }

  std::strong_ordering operator<=>(const Atom& other) const {
    auto order =
        std::tie(size, function, serial) <=> std::tie(other.size, other.function, other.serial);
    if (std::is_eq(order)) order = a.compare(other.a);
    return std::is_eq(order) ? b.compare(other.b) : order;
  }
  bool operator==(const Atom& other) const { return std::is_eq(*this <=> other); }

  bool vanishes_with(const Dim& other) const {
    switch (function) {
      case Function::Unknown: return false;
      case Function::Quotient: return a.vanishes_with(other);
      case Function::NonzeroOr: return a.vanishes_with(other) && b.vanishes_with(other);
      default: return sign != Sign::Any && (a.vanishes_with(other) || b.vanishes_with(other));
    }
  }

  // Whether broadcasting `whole` with `part` gives `whole` again, if it succeeds.
  static bool absorbs(const Dim& whole, const Dim& part) {
    if (whole == part) return true;
    const Atom* atom = whole.atom();
    if (atom == nullptr) return false;
    if (atom->function == Function::Broadcast)
      return absorbs(atom->a, part) || absorbs(atom->b, part);
    // A zero does not broadcast with more than one.
    return atom->function == Function::NonzeroOr && atom->a == part && (atom->b - 1).is_positive();
  }
};

struct Dim::Term {
  std::vector<Atom> atoms;
  int64_t factor;

  bool is(Sign least) const {
    return factor > 0 && std::ranges::all_of(atoms, [=](auto& atom) { return atom.sign >= least; });
  }
  auto operator<=>(const Term&) const = default;
};

Dim Dim::Atom::unknown(Sign sign) {
  static std::atomic<uint64_t> last = 0;
  return normalized({{{{.function = Function::Unknown, .sign = sign, .serial = ++last}}, 1}});
}

Dim Dim::Atom::of(Function function, const Dim& a, const Dim& b, Sign sign) {
  Atom atom{.function = function, .sign = sign, .a = a, .b = b};
  for (const Dim* operand : {&a, &b}) {
    for (const Term& term : operand->terms()) {
      for (const Atom& inner : term.atoms) atom.size += inner.size;
    }
  }
  return atom.size > kMostAtoms ? unknown(sign) : normalized({{{std::move(atom)}, 1}});
}

Dim Dim::unknown() { return Atom::unknown(Sign::NonNegative); }
Dim Dim::unknown_integer() { return Atom::unknown(Sign::Any); }

Dim::Terms Dim::terms() const { return terms_ ? *terms_ : Terms{{{}, value_}}; }

const Dim::Atom* Dim::atom() const {
  if (!terms_ || terms_->size() != 1) return nullptr;
  const Term& term = terms_->front();
  return term.factor == 1 && term.atoms.size() == 1 ? term.atoms.data() : nullptr;
}

std::strong_ordering Dim::compare(const Dim& other) const {
  if (terms_ == other.terms_) return value_ <=> other.value_;
  return terms_ && other.terms_ ? *terms_ <=> *other.terms_ : is_constant() <=> other.is_constant();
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
  const auto wraps = [](const Term& term) {
    return !term.atoms.empty() && (term.factor > kLargestFactor || term.factor < -kLargestFactor);
  };
  if (merged.size() > kMostTerms || std::ranges::any_of(merged, wraps)) return unknown_integer();
  Dim dim;
  dim.terms_ = std::make_shared<const Terms>(std::move(merged));
  return dim;
}

bool Dim::is_non_negative() const {
  if (is_constant()) return value_ >= 0;
  return std::ranges::all_of(*terms_, [](const Term& term) { return term.is(Sign::NonNegative); });
}

bool Dim::is_positive() const {
  if (is_constant()) return value_ > 0;
  return is_non_negative() &&
         std::ranges::any_of(*terms_, [](const Term& term) { return term.is(Sign::Positive); });
}

bool Dim::vanishes_with(const Dim& other) const {
  if (*this == 0 || *this == other) return true;
  if (is_constant() || other.is_constant()) return false;
  // Terms that are never negative add up to zero only if each of them is zero.
  const auto zeros = other.is_non_negative() ? std::span(*other.terms_) : std::span<const Term>();
  return std::ranges::all_of(*terms_, [&](const Term& term) {
    const auto divides = [&](auto& zero) { return std::ranges::includes(term.atoms, zero.atoms); };
    return std::ranges::any_of(zeros, divides) ||
           std::ranges::any_of(term.atoms, [&](auto& atom) { return atom.vanishes_with(other); });
  });
}

bool Dim::equals_unless_zero(const Dim& other) const {
  const Atom* own = atom();
  return *this == other ||
         (own != nullptr && own->function == Function::NonzeroOr && own->a == other);
}

bool Dim::rules_out_zero(const Dim& other) const {
  const Atom* own = atom();
  return own != nullptr && own->function == Function::Quotient && own->b.vanishes_with(other);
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
    if (!exact) {
      return Dim::Atom::of(Function::Quotient, a, b,
                           std::min({sign_of(a), sign_of(b), Sign::NonNegative}));
    }
    term.factor /= divisor.factor;
    for (const Dim::Atom& atom : divisor.atoms)
      term.atoms.erase(std::ranges::find(term.atoms, atom));
  }
  return Dim::normalized(std::move(quotient));
}

Dim min(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) return std::min(a.value_, b.value_);
  if ((b - a).is_non_negative()) return a;
  if ((a - b).is_non_negative()) return b;
  return Dim::Atom::commutative(Function::Min, a, b, std::min(sign_of(a), sign_of(b)));
}

std::optional<Dim> broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (differ(a, b)) return std::nullopt;
  if (a.is_constant() || b.is_constant()) return a.is_constant() ? a : b;
  if (Dim::Atom::absorbs(a, b)) return a;
  if (Dim::Atom::absorbs(b, a)) return b;
  const Sign sign = a.is_positive() && b.is_positive() ? Sign::Positive : Sign::NonNegative;
  return Dim::Atom::commutative(Function::Broadcast, a, b, sign);
}

Dim nonzero_or(const Dim& a, const Dim& b) {
  if (a == 0) return b;
  if (a.is_positive() || b.vanishes_with(a)) return a;
  return Dim::Atom::of(Function::NonzeroOr, a, b, std::max(sign_of(b), Sign::NonNegative));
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
