// The functions of emitter.h that choose among routes and slots.

#include <algorithm>
#include <bit>
#include <cmath>

#include "backends/device/emitter.h"
#include "backends/device/stopwatch.h"
#include "base/system/cancellation.h"

namespace graphkiln::device {
namespace {

// Below this many elements a call costs little more than its launch.
constexpr int64_t kLeastTimed = 1 << 15;
constexpr int64_t kProductsPerElement = 8;
constexpr int kRounds = 4, kRoundsAfresh = 16;
// By how much a later entrant must win, so that noise seldom decides.
constexpr double kMargin = 1.1;
// An entrant that is this many times slower gets no more rounds, and a slot no more races.
constexpr double kBeaten = 3, kHopeless = 10;

// Operands are alike if their axes lie in the same order, and their sizes have as many bits.
std::string described(std::string_view problem, const std::vector<View>& operands) {
  std::string text(problem);
  for (const View& view : operands) {
    text += cat(" ", view.dtype, view.is_dense(view.order()) ? "" : "-strided");
    for (const int64_t axis : view.order()) {
      if (view.shape[axis] > 1)
        text += cat(",", axis, ":", std::bit_width(static_cast<uint64_t>(view.shape[axis])));
    }
  }
  return text;
}

// Empty if none could be timed.
std::optional<size_t> winner(const std::vector<double>& seconds) {
  size_t best = 0;
  for (size_t i = 1; i < seconds.size(); ++i) {
    if (seconds[i] * kMargin < seconds[best]) best = i;
  }
  return std::isfinite(seconds[best]) ? std::optional(best) : std::nullopt;
}

}  // namespace

Emitter::Verdict Emitter::rehearse(FunctionRef<bool()> attempt) {
  const bool was_rehearsing = std::exchange(rehearsing_, true);
  const bool took_every_route = std::exchange(takes_every_route, false);
  std::set<std::string> earlier = std::exchange(missing_, {});
  const bool suits = attempt();
  const bool lacks = !std::exchange(missing_, std::move(earlier)).empty();
  rehearsing_ = was_rehearsing;
  takes_every_route = took_every_route;
  return !suits ? Verdict::Unsuitable : lacks ? Verdict::Lacking : Verdict::Possible;
}

size_t Emitter::first_possible(size_t count, FunctionRef<bool(size_t)> attempt) {
  size_t first_suitable = count - 1;
  for (size_t i = 0; i < count; ++i) {
    const Verdict verdict = rehearse([&] { return attempt(i); });
    if (verdict == Verdict::Possible) return i;
    if (verdict == Verdict::Lacking) first_suitable = std::min(first_suitable, i);
  }
  return first_suitable;
}

Array Emitter::either(Routes routes) {
  const auto attempt = [&](size_t i) { return static_cast<bool>(routes.begin()[i]()); };
  return routes.begin()[first_possible(routes.size(), attempt)]();
}

bool Emitter::is_worth_timing(const std::vector<View>& operands, int64_t products) const {
  const auto is_large = [](const View& view) { return view.count() >= kLeastTimed; };
  const auto is_empty = [](const View& view) { return view.count() == 0; };
  if (std::ranges::any_of(operands, is_empty)) return false;
  return findings_.choices->afresh() || products >= kLeastTimed * kProductsPerElement ||
         std::ranges::any_of(operands, is_large);
}

// The seconds of each entrant; infinite if the device refuses it, or has no room to try it.
std::vector<double> Emitter::race(const std::vector<size_t>& entrants,
                                  FunctionRef<void(size_t)> attempt) {
  const int rounds = findings_.choices->afresh() ? kRoundsAfresh : kRounds;
  std::vector<double> seconds(entrants.size(), INFINITY);
  for (size_t i = 0; i < entrants.size(); ++i) {
    check_cancelled();
    std::vector<Launch> launches;
    std::vector<Launch>* outer = std::exchange(timed_, &launches);
    attempt(entrants[i]);
    timed_ = outer;
    try {
      seconds[i] = time_launches(*queue_, launches, rounds, kBeaten * std::ranges::min(seconds));
    } catch (const Error&) {
      seconds[i] = INFINITY;
    }
  }
  return seconds;
}

Array Emitter::fastest(std::string_view problem, const std::vector<View>& operands, Routes routes,
                       int64_t products) {
  const auto take = [&](size_t i) { return routes.begin()[i](); };
  const auto is_possible = [&](size_t i) {
    return i < routes.size() &&
           rehearse([&] { return static_cast<bool>(take(i)); }) == Verdict::Possible;
  };
  for (size_t i = 0; takes_every_route && i < routes.size(); ++i) {
    if (is_possible(i)) take(i);
  }
  if (rehearsing_) return either(routes);

  const auto held = queue_->hold();
  const std::string key = described(problem, operands);
  if (const auto known = findings_.choices->find(key); known && is_possible(*known))
    return take(*known);
  std::vector<size_t> entrants;
  for (size_t i = 0; i < routes.size() && is_worth_timing(operands, products); ++i) {
    if (is_possible(i)) entrants.push_back(i);
  }
  if (entrants.size() < 2) return either(routes);
  const auto best = winner(race(entrants, [&](size_t i) { take(i); }));
  if (!best) return either(routes);
  findings_.choices->add(key, entrants[*best]);
  return take(entrants[*best]);
}

int Emitter::fastest_slot(const char* name, const std::vector<int>& slots, int64_t products,
                          FunctionRef<Launch(int)> launch_in) {
  if (slots.size() == 1) return slots[0];
  const std::vector<View> operands = launch_in(slots[0]).reads;
  const std::string_view op = name;
  if (is(operands[0].dtype, Integers) && (op == "Div" || op == "Fmod" || op == "Remainder"))
    return slots[0];  // the stopwatch's zeros would trap

  const auto held = queue_->hold();
  Choices& choices = *findings_.choices;
  const std::string key = described(cat("slot of ", op), operands);
  if (const auto known = choices.find(key); known && std::ranges::count(slots, *known) > 0)
    return static_cast<int>(*known);
  if (!is_worth_timing(operands, products)) return slots[0];
  // A plain loop where a tuned product should be would take seconds to lose each race.
  const auto dropped = [&](size_t slot) {
    return cat("dropped ", op, " ", operands[0].dtype, " ", slot);
  };
  std::vector<size_t> entrants;
  for (const int slot : slots) {
    if (entrants.empty() || !choices.find(dropped(slot))) entrants.push_back(slot);
  }
  if (entrants.size() == 1) return slots[0];
  const std::vector<double> seconds =
      race(entrants, [&](size_t slot) { emit(launch_in(static_cast<int>(slot))); });
  const auto best = winner(seconds);
  if (!best) return slots[0];
  for (size_t i = 1; i < entrants.size() && products > 0; ++i) {
    if (std::isfinite(seconds[i]) && seconds[i] > kHopeless * seconds[*best])
      choices.add(dropped(entrants[i]), 1);
  }
  choices.add(key, entrants[*best]);
  return static_cast<int>(entrants[*best]);
}

}  // namespace graphkiln::device
