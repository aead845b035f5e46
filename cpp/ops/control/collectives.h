#pragma once

#include <cstdint>

namespace graphkiln {

class Call;

// Moves a collective's data between the processes of a job, and returns how many they are.
using Transport = int64_t (*)(const Call&);

void set_transport(Transport transport);

}  // namespace graphkiln
