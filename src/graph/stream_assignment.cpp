#include "graph/stream_assignment.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace headrace::graph {
namespace {

bool may_share_stream(const NodeSpec& node, const auto& other) {
  return node.named_stream == other.named_stream &&
         (node.named_stream || node.priority == other.priority);
}

// Covers the operations with chains of dependencies, and assigns each whole chain to one stream. A
// dependency within a chain then needs no event.
class StreamAssigner {
 public:
  StreamAssigner(std::span<const NodeSpec> nodes, std::size_t limit)
      : nodes_(nodes), limit_(limit), states_(nodes.size()) {
    assignment_.steps.resize(nodes.size());
  }

  StreamAssignment assign() && {
    if (nodes_.empty()) return {};
    measure();
    link_chains();
    // The critical path gets the first stream, before any other chain can take it.
    const auto critical =
        std::ranges::max_element(assignment_.steps, {}, &StreamAssignment::Step::rank);
    const auto head = static_cast<OpIndex>(critical - assignment_.steps.begin());
    assign_chain(head, open_stream(nodes_[head]));
    for (OpIndex i = 0; i < nodes_.size(); ++i) {
      if (!states_[i].has_stream) assign_chain(i, choose_stream(i));
      place(i);
    }
    return std::move(assignment_);
  }

 private:
  struct NodeState {
    std::size_t depth = 0;
    // This is the next operation in the same chain.
    std::optional<OpIndex> next;
    bool has_stream = false;
    // This estimate assumes that each operation takes one unit of time.
    std::size_t ends_at = 0;
  };

  // Computes each operation's longest path from the start (its depth) and to the end (its rank).
  void measure() {
    for (OpIndex i = 0; i < nodes_.size(); ++i) {
      for (const OpIndex earlier : nodes_[i].follows) {
        states_[i].depth = std::max(states_[i].depth, states_[earlier].depth + 1);
      }
    }
    for (OpIndex i = nodes_.size(); i-- > 0;) {
      const std::size_t rank = ++assignment_.steps[i].rank;
      for (const OpIndex earlier : nodes_[i].follows) {
        assignment_.steps[earlier].rank = std::max(assignment_.steps[earlier].rank, rank);
      }
    }
  }

  // Links each operation to a predecessor exactly one level above it, since no longer path can
  // connect those two. Operations of higher rank choose first, and among equals the one with the
  // fewest predecessors.
  void link_chains() {
    std::vector<OpIndex> order(nodes_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](OpIndex i) {
      return std::pair(nodes_.size() - assignment_.steps[i].rank, nodes_[i].follows.size());
    });
    for (const OpIndex i : order) {
      const auto is_open = [&](OpIndex earlier) {
        return !states_[earlier].next && states_[earlier].depth + 1 == states_[i].depth &&
               may_share_stream(nodes_[i], nodes_[earlier]);
      };
      const auto& follows = nodes_[i].follows;
      const auto found = std::ranges::find_if(follows, is_open);
      if (found != follows.end()) states_[*found].next = i;
    }
  }

  std::size_t open_stream(const NodeSpec& node) {
    assignment_.streams.push_back({node.priority, node.named_stream});
    unplaced_.push_back(0);
    return assignment_.streams.size() - 1;
  }

  void assign_chain(OpIndex head, std::size_t stream) {
    for (std::optional<OpIndex> i = head; i; i = states_[*i].next) {
      assignment_.steps[*i].stream = stream;
      states_[*i].has_stream = true;
      ++unplaced_[stream];
    }
  }

  // Chooses the stream for the chain that begins at `head`. It prefers a stream that is idle by
  // then, next a new stream, and last the least busy stream.
  std::size_t choose_stream(OpIndex head) {
    const NodeSpec& node = nodes_[head];
    std::size_t suitable = 0;
    std::optional<std::tuple<bool, bool, std::size_t, std::size_t>> best;
    for (std::size_t stream = 0; stream < assignment_.streams.size(); ++stream) {
      if (!may_share_stream(node, assignment_.streams[stream])) continue;
      ++suitable;
      const auto& steps = assignment_.streams[stream].steps;
      const auto is_behind = [&](OpIndex each) { return order_.holds(steps.back(), each); };
      const bool is_idle = unplaced_[stream] == 0 && std::ranges::any_of(node.follows, is_behind);
      const bool saves_event = is_idle && std::ranges::binary_search(node.follows, steps.back());
      const std::tuple cost(!is_idle, !saves_event, free_at(stream) + unplaced_[stream], stream);
      if (!best || cost < *best) best = cost;
    }
    const bool may_open = suitable < (node.named_stream ? 1 : limit_);
    return !best || (std::get<0>(*best) && may_open) ? open_stream(node) : std::get<3>(*best);
  }

  [[nodiscard]] std::size_t free_at(std::size_t stream) const {
    const auto& steps = assignment_.streams[stream].steps;
    return steps.empty() ? 0 : states_[steps.back()].ends_at;
  }

  void place(OpIndex i) {
    StreamAssignment::Step& step = assignment_.steps[i];
    std::size_t begins_at = free_at(step.stream);
    for (const OpIndex earlier : nodes_[i].follows) {
      begins_at = std::max(begins_at, states_[earlier].ends_at);
    }
    states_[i].ends_at = begins_at + 1;
    --unplaced_[step.stream];
    step.place = assignment_.streams[step.stream].steps.size();
    assignment_.streams[step.stream].steps.push_back(i);
    step.waits = order_.add(step.stream, nodes_[i].follows);
    for (const OpIndex awaited : step.waits) assignment_.steps[awaited].is_awaited = true;
  }

  std::span<const NodeSpec> nodes_;
  std::size_t limit_;
  std::vector<NodeState> states_;
  // For each stream, this counts the steps that are assigned to it and not yet placed.
  std::vector<std::size_t> unplaced_;
  HappensBefore order_;
  StreamAssignment assignment_;
};

}  // namespace

StreamAssignment StreamAssignment::of(std::span<const NodeSpec> nodes, std::size_t limit) {
  return StreamAssigner(nodes, limit).assign();
}

HappensBefore::HappensBefore(const StreamAssignment& assignment) {
  for (const StreamAssignment::Step& step : assignment.steps) add(step.stream, step.waits);
}

std::vector<OpIndex> HappensBefore::add(std::size_t stream, std::span<const OpIndex> waits) {
  tails_.resize(std::max(tails_.size(), stream + 1));
  Clock clock = tails_[stream] ? clocks_[*tails_[stream]] : Clock();
  clock.resize(tails_.size());
  // The latest waits come first, since only a later step can imply an earlier one.
  std::vector<OpIndex> needed(waits.begin(), waits.end());
  std::ranges::sort(needed, std::greater());
  std::erase_if(needed, [&](OpIndex awaited) {
    if (has_seen(clock, awaited)) return true;
    std::ranges::transform(clocks_[awaited], clock, clock.begin(), std::ranges::max);
    return false;
  });
  tails_[stream] = streams_.size();
  streams_.push_back(stream);
  clock[stream] = streams_.size();
  clocks_.push_back(std::move(clock));
  return needed;
}

bool HappensBefore::holds(OpIndex earlier, OpIndex later) const {
  return has_seen(clocks_[later], earlier);
}

bool HappensBefore::has_seen(const Clock& clock, OpIndex step) const {
  return streams_[step] < clock.size() && clock[streams_[step]] > step;
}

}  // namespace headrace::graph
