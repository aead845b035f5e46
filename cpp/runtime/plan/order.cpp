#include "runtime/plan/order.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "graph/communication.h"
#include "ops/core/op.h"

namespace graphkiln {
namespace {

constexpr double kAssumedSize = 64;  // of an axis that is not known at load
// The model's own order usually suits the caches, so it stays unless the gain is clear.
constexpr double kWorthReordering = 0.97;

double estimated_bytes(const Value* value) {
  auto bytes = static_cast<double>(std::max<size_t>(size_of(value->fact.dtype), 1));
  if (!value->fact.shape) return bytes * kAssumedSize;
  for (const Dim& dim : *value->fact.shape)
    bytes = std::min(bytes * (dim.is_constant() ? static_cast<double>(dim.value()) : kAssumedSize),
                     0x1p64);
  return bytes;
}

bool involves_other_processes(const Node& node) {
  return communicates(node.type) || std::ranges::any_of(node.bodies(), [](const Graph* body) {
           return std::ranges::any_of(body->nodes, involves_other_processes);
         });
}

// The graph as memory sees it: each node makes one block, which views of it keep alive.
class Blocks {
 public:
  Blocks(const Graph& graph, const Values& wanted) {
    std::vector<bool> needed(graph.node_count());
    std::vector<int> numbers(graph.node_count());
    items_.reserve(graph.nodes.size());
    const auto producers = [&](const Values& values, auto visit) {
      for (const Value* value : values) {
        if (value != nullptr && value->producer != nullptr) visit(value->producer);
      }
    };
    const auto mark = [&](const Node* node) { needed[node->number] = true; };
    producers(wanted, mark);
    for (const Node& node : std::views::reverse(graph.nodes)) {
      if (involves_other_processes(node)) {
        mark(&node);
        keeps_order_ = true;
      }
      if (needed[node.number]) producers(node.inputs, mark);
    }
    for (const Node& node : graph.nodes) {
      if (!needed[node.number]) continue;
      const int number = numbers[node.number] = static_cast<int>(items_.size());
      Item item{.node = &node, .block = number};
      producers(node.inputs,
                [&](const Node* from) { item.sources.push_back(numbers[from->number]); });
      if (node.op->view == nullptr) {
        for (const Value* output : node.outputs) item.bytes += estimated_bytes(output);
      } else if (node.inputs[0]->producer != nullptr) {
        item.block = items_[item.sources[0]].block;
      }
      items_.push_back(std::move(item));
    }
    reads_.resize(items_.size());
    for (const Item& item : items_) {
      for (const int source : item.sources) ++reads_[items_[source].block];
    }
    producers(wanted, [&](const Node* node) {
      ++reads_[items_[roots_.emplace_back(numbers[node->number])].block];
    });
  }

  std::vector<const Node*> best_order() {
    std::vector<int> order(items_.size());
    std::iota(order.begin(), order.end(), 0);
    if (!keeps_order_) {
      std::vector<int> other = depth_first();
      if (peak(other) < kWorthReordering * peak(order)) order = std::move(other);
    }
    std::vector<const Node*> nodes(order.size());
    std::ranges::transform(order, nodes.begin(), [&](int number) { return items_[number].node; });
    return nodes;
  }

 private:
  struct Item {
    const Node* node;
    int block;
    double bytes = 0;
    double need = 0;  // the peak of computing it, were the graph a tree
    std::vector<int> sources, readers;
  };

  // Counts off a node's reads, and returns the bytes that this frees.
  double release(int number, std::vector<int>& reads) const {
    double freed = 0;
    for (const int source : items_[number].sources) {
      const int block = items_[source].block;
      if (--reads[block] == 0) freed += items_[block].bytes;
    }
    return freed;
  }

  double peak(const std::vector<int>& order) const {
    std::vector<int> reads = reads_;
    double live = 0;
    double most = 0;
    for (const int number : order) {
      live += items_[number].bytes;
      most = std::max(most, live);
      live -= release(number, reads);
    }
    return most;
  }

  // Sethi and Ullman's rule: first the operand that needs the most beyond what it leaves behind.
  double sort_by_need(std::vector<int>& operands, double result) const {
    const auto left = [&](int number) { return items_[items_[number].block].bytes; };
    std::ranges::sort(operands, {}, [&](int n) { return std::pair(left(n) - items_[n].need, n); });
    double held = 0;
    double need = 0;
    for (const int operand : operands) {
      need = std::max(need, held + items_[operand].need);
      held += left(operand);
    }
    return std::max(need, held + result);
  }

  // Depth first from the outputs, except that a node runs as soon as it frees what it takes.
  std::vector<int> depth_first() {
    std::vector<size_t> missing(items_.size());
    for (int number = 0; number < std::ssize(items_); ++number) {
      Item& item = items_[number];
      item.need = sort_by_need(item.sources, item.bytes);
      missing[number] = item.sources.size();
      for (const int source : item.sources) items_[source].readers.push_back(number);
    }
    sort_by_need(roots_, 0);

    std::vector<int> order;
    std::vector<int> reads = reads_;
    std::vector<bool> done(items_.size());
    const auto pays = [&](int number) {
      const double freed = release(number, reads);
      for (const int source : items_[number].sources) ++reads[items_[source].block];
      return freed >= items_[number].bytes;
    };
    const auto run = [&](int first) {
      for (std::vector<int> ready{first}; !ready.empty();) {
        const int number = ready.back();
        ready.pop_back();
        if (number != first && !pays(number)) continue;
        done[number] = true;
        order.push_back(number);
        release(number, reads);
        for (const int reader : items_[number].readers) {
          if (--missing[reader] == 0) ready.push_back(reader);
        }
      }
    };
    std::vector<int> stack(roots_.rbegin(), roots_.rend());
    while (!stack.empty()) {
      const int number = stack.back();
      const std::vector<int>& sources = items_[number].sources;
      if (missing[number] > 0) {
        stack.insert(stack.end(), sources.rbegin(), sources.rend());
        continue;
      }
      stack.pop_back();
      if (!done[number]) run(number);
    }
    return order;
  }

  std::vector<Item> items_;
  std::vector<int> reads_;  // per block
  std::vector<int> roots_;
  bool keeps_order_ = false;  // every process must meet its collectives in the same order
};

}  // namespace

std::vector<const Node*> running_order(const Graph& graph, const Values& wanted) {
  return Blocks(graph, wanted).best_order();
}

}  // namespace graphkiln
