#include "backends/cpu/processor.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <ranges>

#include "base/error.h"

namespace graphkiln::cpu {
namespace {

constexpr std::array<std::string_view, 3> kIsaNames{"baseline", "avx2", "avx512"};

std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Isa best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::Baseline;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? Isa::Avx512 : Isa::Avx2;
#else
  return Isa::Baseline;
#endif
}

std::vector<const MicroKernel*>& table() {
  static auto& entries = *new std::vector<const MicroKernel*>;
  return entries;
}

auto choose_micro_kernels() {
  const std::vector<const MicroKernel*> usable = usable_micro_kernels();
  std::array<const MicroKernel*, UINT8_MAX + 1> chosen{};
  const auto choose = [&](const MicroKernel* k) { chosen[static_cast<size_t>(k->operands)] = k; };
  std::ranges::for_each(usable, choose);
  for (const auto part : environment("GRAPHKILN_MICRO_KERNELS") | std::views::split(',')) {
    const std::string_view name(part.begin(), part.end());
    const auto forced = std::ranges::find(usable, name, &MicroKernel::name);
    if (forced == usable.end()) {
      raise(Fault::Input, cat("GRAPHKILN_MICRO_KERNELS names ", quote(name),
                              ", which is no kernel that this processor can run"));
    }
    choose(*forced);
  }
  return chosen;
}

const MicroKernel* chosen_for(Operands operands) {
  return lazily([] { return choose_micro_kernels(); })[static_cast<size_t>(operands)];
}

}  // namespace

Isa active_isa() {
  return lazily([] {
    const std::string_view cap = environment("GRAPHKILN_MAX_ISA");
    const auto* named = std::ranges::find(kIsaNames, cap);
    if (!cap.empty() && named == kIsaNames.end()) {
      raise(Fault::Input,
            cat("GRAPHKILN_MAX_ISA is ", quote(cap), ", but must be baseline, avx2 or avx512"));
    }
    return std::min(best_isa(), static_cast<Isa>(named - kIsaNames.begin()));
  });
}

std::string_view instruction_set() { return kIsaNames.at(static_cast<size_t>(active_isa())); }

MicroKernelEntry::MicroKernelEntry(const MicroKernel& kernel) { table().push_back(&kernel); }

std::vector<const MicroKernel*> usable_micro_kernels() {
  std::vector<const MicroKernel*> usable = table();
  std::erase_if(usable, [](const MicroKernel* k) {
    return k->isa != active_isa() || (k->has_features != nullptr && !k->has_features());
  });
  std::ranges::sort(usable, {}, [](const MicroKernel* k) {
    return std::tuple(k->operands, k->priority, std::string_view(k->name));
  });
  return usable;
}

const MicroKernel& micro_kernel(Operands operands) {
  require(has_micro_kernel(operands), "no kernel takes its operands");
  return *chosen_for(operands);
}

bool has_micro_kernel(Operands operands) { return chosen_for(operands) != nullptr; }

const Caches& caches() {
  return lazily([] {
    Caches sizes;
    for (int index = 0; index < 4; ++index) {
      const std::string folder = cat("/sys/devices/system/cpu/cpu0/cache/index", index, "/");
      int level = 0;
      int64_t kibibytes = 0;
      std::string type;
      std::ifstream(folder + "level") >> level;
      std::ifstream(folder + "size") >> kibibytes;
      std::ifstream(folder + "type") >> type;
      if (kibibytes <= 0 || type == "Instruction") continue;
      (level == 1 ? sizes.l1 : level == 2 ? sizes.l2 : sizes.l3) = kibibytes << 10;
    }
    return sizes;
  });
}

}  // namespace graphkiln::cpu
