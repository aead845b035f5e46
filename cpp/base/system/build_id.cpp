#include "base/system/build_id.h"

#include <link.h>

#include <algorithm>
#include <span>
#include <string_view>

#include "base/tensor/shape.h"

namespace graphkiln {
namespace {

std::string id_among(std::string_view notes) {
  while (notes.size() >= sizeof(ElfW(Nhdr))) {
    const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(notes.data());
    const size_t start = sizeof(note) + round_up(note.n_namesz, 4);
    if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof(note)).starts_with("GNU")) {
      constexpr std::string_view hex = "0123456789abcdef";
      std::string id;
      for (const unsigned char byte : notes.substr(start, note.n_descsz))
        id += {hex[byte >> 4], hex[byte & 15]};
      return id;
    }
    notes.remove_prefix(std::min<size_t>(notes.size(), start + round_up(note.n_descsz, 4)));
  }
  return "";
}

int look_into(dl_phdr_info* binary, size_t, void* result) {
  const std::span segments(binary->dlpi_phdr, binary->dlpi_phnum);
  const auto holds_this_code = [&](const ElfW(Phdr) & segment) {
    const uintptr_t start = binary->dlpi_addr + segment.p_vaddr;
    return reinterpret_cast<uintptr_t>(&look_into) - start < segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_this_code)) return 0;
  std::string& id = *static_cast<std::string*>(result);
  for (const auto& segment : segments) {
    if (segment.p_type != PT_NOTE || !id.empty()) continue;
    id = id_among(
        {reinterpret_cast<const char*>(binary->dlpi_addr + segment.p_vaddr), segment.p_memsz});
  }
  return 1;
}

}  // namespace

std::string build_id() {
  std::string id;
  dl_iterate_phdr(look_into, &id);
  return id;
}

}  // namespace graphkiln
