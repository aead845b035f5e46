// Runs the model on standard input, whose inputs all have defaults. For each output it writes a
// line with the type's name and the sizes, then the elements.

#include <iostream>
#include <iterator>

#include "backends/cpu/backend.h"
#include "onnx/tensor_reader.h"
#include "optimizer/simplify.h"
#include "runtime/execute/model.h"

int main() try {
  using namespace graphkiln;
  const std::string file(std::istreambuf_iterator<char>(std::cin), {});
  TensorReader tensors;
  Imported imported = import_onnx(file, tensors, [](const FunctionQuery&) { return std::nullopt; });
  simplify(*imported.graph);
  const auto backend = cpu::backend();
  lower_for(*backend, *imported.graph, true);
  for (const Tensor& output : Model(std::move(imported), backend, 2).run({})) {
    std::cout << name_of(output.dtype);
    for (const int64_t size : output.shape) std::cout << ' ' << size;
    std::cout << '\n' << std::string_view(static_cast<const char*>(output.data), output.bytes());
  }
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
