#include "optimizer/engine/rule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

namespace graphkiln {
namespace {

std::string tried;

template <char Name>
Value* decline(Builder&, const Match&) {
  tried += Name;
  return nullptr;
}

bool applies(const RuleSet& rules) {
  Graph graph;
  return rules.apply(graph, graph.add_node("Neg", {graph.add_value("x")}, 1));
}

TEST(RuleSet, TriesByPriorityAndThenByNameInWhateverOrderRulesAreAdded) {
  std::vector<Rule> rules{{"a", {"Neg(x)"}, decline<'a'>},
                          {"b", {"Neg(x)"}, decline<'b'>, -1},
                          {"c", {"Neg(x)"}, decline<'c'>, 1},
                          {"d", {"Neg(x)"}, decline<'d'>}};
  do {
    RuleSet set;
    set.add(rules);
    tried.clear();
    EXPECT_FALSE(applies(set));
    EXPECT_EQ(tried, "cadb");
  } while (std::ranges::next_permutation(rules, {}, &Rule::name).found);
}

TEST(RuleSet, ARuleThatRaisesFailsOnlyUnderTest) {
  RuleSet set;
  set.add({{"broken", {"Neg(x)"}, [](Builder&, const Match&) -> Value* { fail("no"); }}});
  setenv("GRAPHKILN_CHECK_RULES", "1", 1);
  EXPECT_THROW(applies(set), std::logic_error);
  unsetenv("GRAPHKILN_CHECK_RULES");
  EXPECT_FALSE(applies(set));
}

}  // namespace
}  // namespace graphkiln
