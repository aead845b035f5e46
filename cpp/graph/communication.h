#pragma once

#include <string_view>

namespace graphkiln {

// Whether an operator exchanges data with other processes. They wait for it, so it must run even
// if its own process uses none of its results.
inline bool communicates(std::string_view type) {
  return type.starts_with("AllReduce") || type == "AllGather" || type == "Broadcast" ||
         type == "Send" || type == "Recv";
}

}  // namespace graphkiln
