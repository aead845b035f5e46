#include "backends/cpu/elementwise/formula.h"

#include <algorithm>
#include <bit>

namespace graphkiln::cpu {
namespace {

constexpr int64_t kPiece = 1024;  // elements in a register

// Turns a sum with a product that nothing else uses into one operation.
void contract(Formula& formula, size_t first) {
  for (Term& term : std::span(formula).subspan(first)) {
    for (size_t side = 0; side < 2 && term.opcode == Opcode::Add; ++side) {
      const int64_t source = term.sources.at(side);
      if (source > Term::result_of(first) || count_uses(formula, source) != 1) continue;
      const Term& product = formula[Term::term_of(source)];
      if (product.opcode != Opcode::Mul) continue;
      term = {Opcode::MulAdd, {product.sources[0], product.sources[1], term.sources.at(1 - side)}};
    }
  }
}

}  // namespace

Formula formula_of(const Attributes& attributes) {
  Formula formula;
  const Ints code = attributes.ints("formula");
  for (size_t i = 0; i + 3 < code.size(); i += 4) {
    formula.push_back({static_cast<Opcode>(code[i]), {code[i + 1], code[i + 2], code[i + 3]}});
  }
  return formula;
}

void set_formula(Attributes& attributes, const Formula& formula) {
  Ints code;
  for (const auto& [opcode, sources] : formula) {
    code.insert(code.end(), {static_cast<int64_t>(opcode), sources[0], sources[1], sources[2]});
  }
  attributes.set("formula", std::move(code));
}

size_t count_uses(std::span<const Term> formula, int64_t source) {
  size_t uses = 0;
  for (const Term& term : formula) uses += std::ranges::count(term.sources, source);
  return uses;
}

Evaluator::Evaluator(Formula formula, size_t first) {
  contract(formula, first);
  std::array<int, kMostTerms> register_of{};
  unsigned busy = 0;
  for (size_t i = first; i < formula.size(); ++i) {
    const auto later = std::span(formula).subspan(i + 1);
    if (!later.empty() && count_uses(later, Term::result_of(i)) == 0) continue;
    Step step{.apply = routines<ElementRoutines>().find(formula[i].opcode)};
    for (int64_t source : formula[i].sources) {
      if (source == Term::kNone) break;
      if (source <= Term::result_of(first)) {
        const int held = register_of.at(Term::term_of(source));
        step.places.push_back(~held);
        if (count_uses(later, source) == 0) busy &= ~(1U << held);
        continue;
      }
      source = std::max(source, Term::kAnchor);
      const auto known = std::ranges::find(operands_, source);
      step.places.push_back(static_cast<int>(known - operands_.begin()));
      if (known == operands_.end()) operands_.push_back(source);
    }
    step.target = register_of.at(i) = std::countr_one(busy);
    busy |= 1U << step.target;
    steps_.push_back(std::move(step));
  }
}

void Evaluator::run(const Strip* operands, float* out, int64_t out_stride, int64_t rows,
                    int64_t columns) const {
  alignas(64) std::array<std::array<float, kPiece>, kMostTerms> registers;
  const int64_t piece_columns = steps_.size() == 1 ? columns : std::min(columns, kPiece);
  const int64_t piece_rows = steps_.size() == 1 ? rows : kPiece / piece_columns;
  for (int64_t row = 0; row < rows; row += piece_rows) {
    for (int64_t column = 0; column < columns; column += piece_columns) {
      const int64_t height = std::min(piece_rows, rows - row);
      const int64_t width = std::min(piece_columns, columns - column);
      for (const Step& step : steps_) {
        const bool last = &step == &steps_.back();
        const int64_t stride = last ? out_stride : width;
        // Rows without gaps between them run as one.
        bool flat = stride == width;
        std::array<Strip, 3> strips;
        for (size_t i = 0; i < step.places.size(); ++i) {
          const int place = step.places[i];
          Strip& strip = strips[i];
          strip = place < 0 ? Strip{registers[~place].data(), width, false} : operands[place];
          if (place >= 0) strip.data += row * strip.row_stride + (strip.repeats ? 0 : column);
          flat = flat && strip.row_stride == (strip.repeats ? 0 : width);
        }
        float* target = last ? out + row * out_stride + column : registers[step.target].data();
        step.apply(strips.data(), target, stride, flat ? 1 : height, flat ? height * width : width);
      }
    }
  }
}

}  // namespace graphkiln::cpu
