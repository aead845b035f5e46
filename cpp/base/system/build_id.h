#pragma once

#include <string>

namespace graphkiln {

// The linker's hash of the binary that holds this code, in hexadecimal. Empty if it has none.
std::string build_id();

}  // namespace graphkiln
