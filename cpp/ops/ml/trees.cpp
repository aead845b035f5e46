// The three ways in which ai.onnx.ml describes an ensemble of decision trees.

#include <array>
#include <cmath>
#include <map>

#include "ops/ml/forest.h"
#include "ops/ml/predictor.h"

namespace graphkiln::ml {
namespace {

using Test = Trees::Test;

constexpr auto kTestNames =
    std::to_array<std::string_view>({"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT",
                                     "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF"});

// Reads lists that must be equally long.
struct Table {
  const Attributes& attributes;
  size_t rows;

  template <class T>
  T checked(T list, std::string_view name) const {
    require(list.size() == rows, "attribute ", quote(name), " has ", list.size(),
            " entries, but needs ", rows);
    return list;
  }
  Ints ints(const std::string& name) const { return checked(attributes.ints(name), name); }
  std::vector<double> reals(const std::string& name) const {
    return checked(numbers(attributes, {name + "_as_tensor", name}), name);
  }
};

// What both forms say of each node.
std::vector<Trees::Node> read_nodes(const Table& table, const std::string& thresholds_name) {
  const Ints features = table.ints("nodes_featureids");
  const Ints if_true = table.ints("nodes_truenodeids");
  const Ints if_false = table.ints("nodes_falsenodeids");
  const std::vector<double> thresholds = table.reals(thresholds_name);
  Ints missing = table.attributes.ints("nodes_missing_value_tracks_true");
  missing.resize(table.rows);
  std::vector<Trees::Node> nodes(table.rows);
  for (size_t i = 0; i < table.rows; ++i)
    nodes[i] = {Test::Leaf, missing[i] != 0, features[i], if_true[i], if_false[i], thresholds[i]};
  return nodes;
}

// The older form names nodes by tree and number. `prefix` starts the attributes of the votes.
Trees read_numbered_trees(const Attributes& attributes, const std::string& prefix) {
  const auto& modes = attributes.get<std::vector<std::string>>("nodes_modes");
  const Table table{attributes, modes.size()};
  const Ints tree_ids = table.ints("nodes_treeids");
  const Ints node_ids = table.ints("nodes_nodeids");
  std::vector<std::array<int64_t, 3>> index;
  for (size_t i = 0; i < table.rows; ++i)
    index.push_back({tree_ids[i], node_ids[i], static_cast<int64_t>(i)});
  if (!std::ranges::is_sorted(index)) std::ranges::sort(index);
  const auto find = [&](int64_t tree, int64_t node) {
    const auto found = std::ranges::lower_bound(index, std::array<int64_t, 3>{tree, node, 0});
    require(found != index.end() && (*found)[0] == tree && (*found)[1] == node, "tree ", tree,
            " has no node ", node);
    return (*found)[2];
  };

  Trees trees{read_nodes(table, "nodes_values")};
  std::vector<bool> is_child(table.rows);
  for (size_t i = 0; i < table.rows; ++i) {
    Trees::Node& node = trees.nodes[i];
    const auto* name = std::ranges::find(kTestNames, modes[i]);
    node.test = static_cast<Test>(name - kTestNames.begin());
    require(name != kTestNames.end() && node.test != Test::Member, "nodes_modes cannot hold ",
            quote(modes[i]));
    if (node.test == Test::Leaf) continue;
    node.if_true = find(tree_ids[i], node.if_true);
    node.if_false = find(tree_ids[i], node.if_false);
    is_child[node.if_true] = is_child[node.if_false] = true;
  }
  // A root need not have the lowest number.
  std::map<int64_t, int64_t> roots;
  for (size_t i = 0; i < table.rows; ++i) {
    if (!is_child[i]) roots.try_emplace(tree_ids[i], i);
  }
  for (const auto& [tree, root] : roots) trees.roots.push_back(root);
  const Ints targets = attributes.ints(prefix + "ids");
  const Table votes{attributes, targets.size()};
  const Ints voting_trees = votes.ints(prefix + "treeids");
  const Ints voting_nodes = votes.ints(prefix + "nodeids");
  const std::vector<double> weights = votes.reals(prefix + "weights");
  for (size_t i = 0; i < votes.rows; ++i)
    trees.nodes[find(voting_trees[i], voting_nodes[i])].votes.push_back({targets[i], weights[i]});
  return trees;
}

// TreeEnsemble lists the leaves apart from the other nodes.
Trees read_indexed_trees(const Attributes& attributes) {
  const Ints modes = attributes.get<Tensor>("nodes_modes").to_ints();
  const Table table{attributes, modes.size()};
  const Ints true_leaves = table.ints("nodes_trueleafs");
  const Ints false_leaves = table.ints("nodes_falseleafs");
  const std::vector<double> members = numbers(attributes, {"membership_values"});
  const Ints targets = attributes.ints("leaf_targetids");
  const std::vector<double> weights = Table{attributes, targets.size()}.reals("leaf_weights");
  const auto position = [&](int64_t index, bool leaf) {
    require(index >= 0 && index < std::ssize(leaf ? targets : modes), "it has no ",
            leaf ? "leaf " : "node ", index);
    return leaf ? index + std::ssize(modes) : index;
  };

  Trees trees{read_nodes(table, "nodes_splits")};
  auto member = members.begin();
  for (size_t i = 0; i < table.rows; ++i) {
    require(modes[i] >= 0 && modes[i] < static_cast<int>(Test::Leaf), "nodes_modes cannot hold ",
            modes[i]);
    Trees::Node& node = trees.nodes[i];
    node.test = static_cast<Test>(modes[i]);
    node.if_true = position(node.if_true, true_leaves[i] != 0);
    node.if_false = position(node.if_false, false_leaves[i] != 0);
    if (node.test != Test::Member) continue;
    require(member != members.end(), "membership_values has too few sets");
    // NaN ends each set.
    while (member != members.end() && !std::isnan(*member++)) node.members.push_back(member[-1]);
  }
  for (size_t i = 0; i < targets.size(); ++i)
    trees.nodes.push_back({.votes = {{targets[i], weights[i]}}});
  for (const int64_t root : attributes.get<Ints>("tree_roots"))
    trees.roots.push_back(position(root, false));
  return trees;
}

class Ensemble : public Predictor {
 protected:
  Ensemble(const Attributes& attributes, bool classifies, const Trees& trees)
      : Predictor(attributes, classifies),
        base(numbers(attributes, {"base_values_as_tensor", "base_values"})),
        forest(trees, classifies ? labels.count() : attributes.integer("n_targets", 1),
               static_cast<Forest::Aggregate>(
                   choice(attributes, "aggregate_function", {"AVERAGE", "SUM", "MIN", "MAX"}, 1))) {
    constexpr int64_t work_per_tree = 40;
    width = classifies ? labels.count() : attributes.integer("n_targets", 1);
    require(width > 0, "n_targets cannot be ", width);
    require(base.size() <= 1 || std::ssize(base) == width, "it needs ", width, " base_values");
    features = forest.features();
    allows_more_features = true;
    work = forest.size() * std::max(work_per_tree, forest.longest_walk());
  }

  void predict(const Tensor& rows, double* scores, int64_t*, const VectorRoutines&) const override {
    forest.predict(rows, scores);
    for (int64_t i = 0; !base.empty() && i < rows.shape[0] * width; ++i)
      scores[i] += base[i % base.size()];
  }

  std::vector<double> base;
  Forest forest;
};

struct IndexedEnsemble : Ensemble {
  explicit IndexedEnsemble(const Attributes& attributes)
      : Ensemble(attributes, false, read_indexed_trees(attributes)) {}
};

struct Regressor : Ensemble {
  explicit Regressor(const Attributes& attributes)
      : Ensemble(attributes, false, read_numbered_trees(attributes, "target_")) {}
};

class Classifier : public Ensemble {
 public:
  explicit Classifier(const Attributes& attributes)
      : Ensemble(attributes, true, read_numbered_trees(attributes, "class_")) {
    const Ints voted = attributes.ints("class_ids");
    if (width != 2 || voted.empty() || std::ranges::min(voted) != std::ranges::max(voted)) return;
    single_ = voted[0];
    if (!base.empty()) base = {base.back()};
    const std::vector<double> weights =
        numbers(attributes, {"class_weights_as_tensor", "class_weights"});
    const bool raw = transform == Transform::None || transform == Transform::Probit;
    total_ = raw && std::ranges::min(weights) >= 0 ? 1 : 0;
  }

 private:
  void predict(const Tensor& rows, double* scores, int64_t* classes,
               const VectorRoutines& routines) const override {
    Ensemble::predict(rows, scores, classes, routines);
    for (int64_t i = 0; i < rows.shape[0]; ++i, scores += width) {
      // Weights such as a tenth are rounded, and their sums must still tie.
      for (double& score : std::span(scores, width)) score = static_cast<float>(score);
      if (single_ >= 0) {
        scores[1] = scores[single_];
        scores[0] = total_ - scores[1];
      }
      classes[i] = best(std::span(scores, width));
    }
  }

  // Of two classes, exporters often give votes to only one. Whichever it is, they mean the second.
  // Its score is a probability or else a margin, and so the two add up to one or to zero.
  int64_t single_ = -1;
  double total_ = 0;
};

const Operators registered{
    predictor<IndexedEnsemble>("ai.onnx.ml.TreeEnsemble", 1),
    predictor<Classifier>("ai.onnx.ml.TreeEnsembleClassifier", 2),
    predictor<Regressor>("ai.onnx.ml.TreeEnsembleRegressor", 1),
};

}  // namespace
}  // namespace graphkiln::ml
