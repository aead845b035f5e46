#include "backends/device/findings.h"

#include <algorithm>
#include <fstream>

#include "base/error.h"

namespace graphkiln::device {

// A damaged line can only cost speed, since a choice is among ways that all work.
Choices::Choices(std::string path, bool afresh) : path_(std::move(path)), afresh_(afresh) {
  if (afresh) return;
  std::ifstream file(path_);
  for (std::string line; std::getline(file, line);) {
    const size_t tab = line.find('\t');
    if (tab != std::string::npos)
      known_[line.substr(0, tab)] = std::strtoul(line.c_str() + tab, nullptr, 10);
  }
}

std::optional<size_t> Choices::find(const std::string& problem) const {
  const auto found = known_.find(problem);
  return found != known_.end() ? std::optional(found->second) : std::nullopt;
}

// Without a writable file, the next process just times again.
void Choices::add(const std::string& problem, size_t choice) {
  known_[problem] = choice;
  std::ofstream(path_, std::ios::app) << cat(problem, "\t", choice, "\n");
}

void Findings::add(const std::string& name, DType operand, DType result, int slot,
                   std::string fault) {
  Finding& finding = findings_[{name, operand, result}];
  if (fault.empty()) {
    finding.slots.push_back(slot);
  } else if (finding.fault.empty()) {
    finding.fault = std::move(fault);
  }
}

const Finding* Findings::find(const char* name, DType operand, DType result) const {
  const auto found = findings_.find({name, operand, result});
  return found != findings_.end() ? &found->second : nullptr;
}

bool Findings::has(std::string_view name) const {
  return std::ranges::any_of(findings_, [&](const auto& entry) {
    return std::get<0>(entry.first) == name && !entry.second.slots.empty();
  });
}

}  // namespace graphkiln::device
