#include "ops/ml/forest.h"

#include <array>
#include <cmath>
#include <map>

#include "base/system/cancellation.h"

namespace graphkiln::ml {
namespace {

using Test = Trees::Test;

constexpr int kLanes = 8;

// Branches may join, but a walk must end. Returns the most tests and votes on one.
int64_t check_links(const Trees& trees) {
  const int64_t count = std::ssize(trees.nodes);
  const auto check = [&](int64_t node) {
    require(node >= 0 && node < count, "a tree leads to a node that does not exist");
    return node;
  };
  require(count < INT32_MAX / 2, "its trees have too many nodes");
  std::ranges::for_each(trees.roots, check);
  Ints parents(count);
  for (const Trees::Node& node : trees.nodes) {
    if (node.test == Test::Leaf) continue;
    ++parents[check(node.if_true)];
    ++parents[check(node.if_false)];
  }
  Ints freed;
  Ints depths(count);
  int64_t longest = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (parents[i] == 0) freed.push_back(i);
  }
  for (size_t i = 0; i < freed.size(); ++i) {
    const Trees::Node& node = trees.nodes[freed[i]];
    const int64_t depth = depths[freed[i]];
    longest = std::max(longest, depth + std::ssize(node.votes));
    if (node.test == Test::Leaf) continue;
    for (const int64_t child : {node.if_true, node.if_false}) {
      depths[child] = std::max(depths[child], depth + 1);
      if (--parents[child] == 0) freed.push_back(child);
    }
  }
  require(std::ssize(freed) == count, "a tree has a cycle");
  return longest;
}

// A node's test as `sign * x <= threshold`, or as membership of a set. Both must fail on NaN, so
// where NaN is to pass they test the opposite, and are `inverted`.
struct Restated {
  double sign = 1, threshold = 0;
  bool inverted;
  std::vector<double> members;

  explicit Restated(const Trees::Node& node) : inverted(node.true_if_missing) {
    if (node.test >= Test::Equal) {
      members = node.test == Test::Member ? node.members : std::vector{node.threshold};
      std::erase_if(members, [](double member) { return std::isnan(member); });
      std::ranges::sort(members);
      // A set may hold NaN, as its last member.
      inverted = node.test == Test::Unequal;
      if (node.true_if_missing && !inverted) members.push_back(NAN);
      threshold = NAN;
      return;
    }
    const bool upward = (node.test >= Test::AtLeast) != inverted;
    const bool strict = (node.test == Test::Below || node.test == Test::Above) != inverted;
    sign = upward ? -1 : 1;
    threshold = sign * node.threshold;
    if (strict) threshold = threshold == -INFINITY ? NAN : std::nextafter(threshold, -INFINITY);
    if (inverted && std::isnan(node.threshold)) threshold = INFINITY;
  }
};

bool holds(std::span<const double> members, double value) {
  if (std::isnan(value)) return std::isnan(members.back());
  const auto found = std::lower_bound(members.begin(), members.end(), value);
  return found != members.end() && *found == value;
}

}  // namespace

Forest::Forest(const Trees& trees, int64_t targets, Aggregate aggregate)
    : targets_(targets), longest_walk_(check_links(trees)), aggregate_(aggregate) {
  std::map<std::pair<int64_t, double>, uint32_t> column_of;
  // What each node looks like wherever it is placed, and which node each step is.
  std::vector<Step> forms(trees.nodes.size(), {NAN, 0, 0});
  std::vector<Range> ranges(trees.nodes.size());
  Ints placed = trees.roots;
  const auto appended = [](auto& list, const auto& more) {
    const size_t begin = list.size();
    list.insert(list.end(), more.begin(), more.end());
    return Range{static_cast<uint32_t>(begin), static_cast<uint32_t>(list.size())};
  };
  for (size_t i = 0; i < trees.nodes.size(); ++i) {
    const Trees::Node& node = trees.nodes[i];
    if (node.test == Test::Leaf) {
      ranges[i] = appended(votes_, node.votes);
      continue;
    }
    require(node.feature >= 0, "a tree reads feature ", node.feature);
    features_ = std::max(features_, checked_add(node.feature, 1));
    const Restated test(node);
    const auto [column, is_new] = column_of.try_emplace({node.feature, test.sign}, columns_.size());
    if (is_new) columns_.push_back({node.feature, test.sign});
    forms[i] = {test.threshold, column->second, static_cast<uint32_t>(placed.size())};
    ranges[i] = appended(members_, test.members);
    placed.push_back(test.inverted ? node.if_true : node.if_false);
    placed.push_back(test.inverted ? node.if_false : node.if_true);
  }
  for (const Trees::Vote& vote : votes_)
    require(vote.target >= 0 && vote.target < targets, "a leaf votes for ", vote.target, " of ",
            targets, " targets");
  for (const int64_t node : placed) {
    const bool leaf = trees.nodes[node].test == Test::Leaf;
    const auto here = static_cast<uint32_t>(steps_.size());
    if (here < trees.roots.size()) roots_.push_back(here);
    steps_.push_back(leaf ? Step{NAN, 0, here} : forms[node]);
    leaves_.push_back(leaf ? ranges[node] : Range{});
    if (!members_.empty()) sets_.push_back(leaf ? Range{} : ranges[node]);
  }
}

// Takes all rows down one tree before the next, so that the tree stays in the cache and each row
// adds its votes in the same order however many rows there are.
template <bool with_sets>
void Forest::walk(std::span<const double> values, int64_t rows, double* scores) const {
  const Step* steps = steps_.data();
  int64_t tree = 0;
  int64_t row = 0;
  while (tree < size()) {
    check_cancelled_before(longest_walk_);
    std::array<uint32_t, kLanes> at{};
    std::array<const double*, kLanes> inputs{};
    std::array<double*, kLanes> outputs{};
    int used = 0;
    for (; used < kLanes && tree < size(); ++used) {
      at[used] = roots_[tree];
      inputs[used] = &values[row * columns_.size()];
      outputs[used] = scores + row * targets_;
      if (++row == rows) row = 0, ++tree;
    }
    std::fill(at.begin() + used, at.end(), at[0]);
    std::fill(inputs.begin() + used, inputs.end(), inputs[0]);
    for (uint32_t walking = 1; walking != 0;) {
      walking = 0;
#pragma GCC unroll kLanes
      for (int lane = 0; lane < kLanes; ++lane) {
        const Step& step = steps[at[lane]];
        const double value = inputs[lane][step.column];
        bool passes = value <= step.threshold;
        if constexpr (with_sets) {
          const auto [begin, end] = sets_[at[lane]];
          if (begin != end) passes = holds(std::span(members_).subspan(begin, end - begin), value);
        }
        at[lane] = step.on_false + static_cast<uint32_t>(passes);
        walking |= steps[at[lane]].column;
      }
    }
    for (int lane = 0; lane < used; ++lane) {
      const auto [begin, end] = leaves_[at[lane]];
      for (const auto [target, weight] : std::span(votes_).subspan(begin, end - begin)) {
        double& score = outputs[lane][target];
        score = aggregate_ <= Aggregate::Sum   ? score + weight
                : aggregate_ == Aggregate::Min ? std::fmin(score, weight)
                                               : std::fmax(score, weight);
      }
    }
  }
}

void Forest::predict(const Tensor& rows, double* scores) const {
  const int64_t count = rows.shape[0];
  std::vector<double> values(count * columns_.size());
  for (int64_t row = 0; row < count; ++row) {
    const double* given = rows.as<double>() + row * rows.shape[1];
    for (size_t i = 1; i < columns_.size(); ++i)
      values[row * columns_.size() + i] = given[columns_[i].feature] * columns_[i].sign;
  }
  const std::span results(scores, count * targets_);
  const bool sums = aggregate_ <= Aggregate::Sum;
  std::ranges::fill(results, sums ? 0 : NAN);
  sets_.empty() ? walk<false>(values, count, scores) : walk<true>(values, count, scores);
  for (double& score : results) {
    if (aggregate_ == Aggregate::Average && size() > 0) score /= static_cast<double>(size());
    if (!sums && std::isnan(score)) score = 0;
  }
}

}  // namespace graphkiln::ml
