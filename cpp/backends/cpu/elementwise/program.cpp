#include "backends/cpu/elementwise/program.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/registry.h"

namespace graphkiln::cpu {
namespace {

constexpr int64_t kPiece = 1024;  // elements in a register

auto table() { return routines<ElementRoutines>().all; }

// Turns a sum with a product, or a product with a sigmoid, into one operation, if nothing else uses
// the inner one.
void contract(Instructions& program, size_t first) {
  for (Instruction& instruction : std::span(program).subspan(first)) {
    for (size_t side = 0; side < 2; ++side) {
      const int64_t source = instruction.sources.at(side);
      const int64_t other = instruction.sources.at(1 - side);
      const bool adds = instruction.op == "Add";
      if ((!adds && instruction.op != "Mul") || source > Instruction::result_of(first) ||
          count_uses(program, source) != 1)
        continue;
      const auto& [op, sources] = program[Instruction::index_of(source)];
      if (adds && op == "Mul") instruction = {"MulAdd", {sources[0], sources[1], other}};
      if (!adds && op == "Sigmoid")
        instruction = {"MulSigmoid", {other, sources[0], Instruction::kNone}};
    }
  }
}

}  // namespace

int64_t opcode_of(std::string_view op) {
  const auto found = std::ranges::find(table(), op, &ElementRoutines::Routine::name);
  return found != table().end() ? found - table().begin() : -1;
}

Instructions program_of(const Attributes& attributes) {
  Instructions program;
  const Ints code = attributes.ints("program");
  for (size_t i = 0; i + 3 < code.size(); i += 4)
    program.push_back({table()[code[i]].name, {code[i + 1], code[i + 2], code[i + 3]}});
  return program;
}

void set_program(Attributes& attributes, const Instructions& program) {
  Ints code;
  for (const auto& [op, sources] : program)
    code.insert(code.end(), {opcode_of(op), sources[0], sources[1], sources[2]});
  attributes.set("program", std::move(code));
}

size_t count_uses(std::span<const Instruction> program, int64_t source) {
  size_t uses = 0;
  for (const Instruction& instruction : program)
    uses += std::ranges::count(instruction.sources, source);
  return uses;
}

void check_program(Inference& rule, size_t anchor_inputs) {
  const auto check = [](bool condition) { require(condition, "its program is malformed"); };
  std::span<const int64_t> code;
  if (rule.attributes.has("program")) code = rule.attributes.get<Ints>("program");
  const auto first = static_cast<int64_t>(anchor_inputs);
  const auto count = static_cast<int64_t>(rule.input_count());
  check(code.size() % 4 == 0 && code.size() / 4 <= kMostInstructions);
  check(std::cmp_less_equal(count - first, kMostOperands));
  check(!code.empty() || (first > 0 && count <= first));
  for (size_t index = 0; index < code.size() / 4; ++index) {
    const int64_t opcode = code[4 * index];
    check(opcode >= 0 && opcode < std::ssize(table()));
    for (int i = 0; i < 3; ++i) {
      const int64_t source = code[4 * index + 1 + i];
      const bool exists = (source >= first && source < count) ||
                          (source == Instruction::kAnchor && first > 0) ||
                          (source < Instruction::kAnchor && source > Instruction::result_of(index));
      check(i < table()[opcode].arity ? exists : source == Instruction::kNone);
    }
  }
  for (size_t i = anchor_inputs; i < rule.input_count(); ++i) expect_float(rule, i);
}

Evaluator::Evaluator(Instructions program, size_t first) {
  contract(program, first);
  std::array<int, kMostInstructions> register_of{};
  unsigned busy = 0;
  for (size_t i = first; i < program.size(); ++i) {
    const auto later = std::span(program).subspan(i + 1);
    if (!later.empty() && count_uses(later, Instruction::result_of(i)) == 0) continue;
    Step step{.apply = table()[opcode_of(program[i].op)].apply};
    for (int64_t source : program[i].sources) {
      if (source == Instruction::kNone) break;
      if (source <= Instruction::result_of(first)) {
        const int held = register_of.at(Instruction::index_of(source));
        step.places.push_back(~held);
        if (count_uses(later, source) == 0) busy &= ~(1U << held);
        continue;
      }
      source = std::max(source, Instruction::kAnchor);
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
  alignas(64) std::array<std::array<float, kPiece>, kMostInstructions> registers;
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
