// runner THREADS [PRECISION]
//
// Runs the model on standard input, whose inputs all have defaults. For each output it writes a
// line with the type's name and the sizes, then the elements. A string ends in a zero byte.

#include <iostream>
#include <iterator>

#include "backends/cpu/backend.h"
#include "onnx/tensor_reader.h"
#include "optimizer/engine/options.h"
#include "optimizer/simplify.h"
#include "runtime/execute/model.h"

int main(int count, char** words) try {
  using namespace graphkiln;
  const std::vector<std::string> arguments(words + 1, words + count);
  const int threads = std::stoi(arguments.at(0));
  const std::map<std::string, Precision> precisions{
      {"32-bit", Precision::Bits32}, {"16-bit", Precision::Bits16}, {"8-bit", Precision::Bits8}};
  OptimizerOptions options({});
  if (arguments.size() > 1) options.precision = precisions.at(arguments[1]);
  const std::string file(std::istreambuf_iterator<char>(std::cin), {});
  TensorReader tensors;
  Imported imported = import_onnx(file, tensors, [](const FunctionQuery&) { return std::nullopt; });
  simplify(*imported.graph);
  const auto backend = cpu::backend();
  lower_for(*backend, *imported.graph, true);
  for (const Tensor& output : Model(std::move(imported), backend, threads).run({})) {
    std::cout << name_of(output.dtype);
    for (const int64_t size : output.shape) std::cout << ' ' << size;
    std::cout << '\n';
    if (is(output.dtype, Strings)) {
      for (const std::string& text : output.span<std::string>()) std::cout << text << '\0';
    } else {
      std::cout << std::string_view(static_cast<const char*>(output.data), output.bytes());
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
