// Which stream runs each operation, and which events it waits for. Every stream takes its
// operations in the list's order, so one thread can issue them all in that order.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "headrace/program.h"

namespace headrace::graph {

// What the planner knows of an operation.
struct NodeSpec {
  std::vector<OpIndex> follows;  // ascending
  int priority = 0;
  std::optional<std::size_t> named_stream{};  // the same number for the same stream
};

struct StreamAssignment {
  struct LogicalStream {
    int priority = 0;
    std::optional<std::size_t> named_stream;
    std::vector<OpIndex> steps{};
  };

  struct Step {
    std::size_t stream = 0;
    std::size_t place = 0;  // in its lane
    // On other lanes. None is implied by another, or by what the lane has waited for already.
    std::vector<OpIndex> waits{};
    bool is_awaited = false;
    // How many operations there are on the longest path from here to the end.
    std::size_t rank = 0;
  };

  // Opens at most `limit` lanes of each priority, besides one for each named stream.
  static StreamAssignment of(std::span<const NodeSpec> nodes, std::size_t limit);

  std::vector<LogicalStream> streams;
  std::vector<Step> steps;
};

// The order that a plan's lanes and waits give, whatever they were meant to.
class HappensBefore {
 public:
  HappensBefore() = default;
  explicit HappensBefore(const StreamAssignment& assignment);

  // Adds the next step. Of `waits`, it gives back those that are not implied.
  std::vector<OpIndex> add(std::size_t stream, std::span<const OpIndex> waits);
  // True for a step and itself too.
  [[nodiscard]] bool holds(OpIndex earlier, OpIndex later) const;

 private:
  // For each lane, one more than the last of its steps that is sure to have ended.
  using Clock = std::vector<OpIndex>;

  [[nodiscard]] bool has_seen(const Clock& clock, OpIndex step) const;

  std::vector<std::size_t> streams_;
  std::vector<Clock> clocks_;
  std::vector<std::optional<OpIndex>> tails_;
};

}  // namespace headrace::graph
