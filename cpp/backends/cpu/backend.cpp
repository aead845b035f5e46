#include "backends/cpu/backend.h"

namespace graphkiln::cpu {

std::shared_ptr<const Backend> backend() { return std::make_shared<const Backend>(); }

std::string_view instruction_set() { return "baseline"; }

}  // namespace graphkiln::cpu
