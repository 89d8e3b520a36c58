// Decides which stream runs each operation, and which events the operation waits for. Every stream
// runs its operations in program order, so one thread can issue them all in that order.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "headrace/program.h"

namespace headrace::graph {

// The dependencies and the stream preferences of one operation.
struct NodeSpec {
  // These are the operations that it must follow, in ascending order.
  std::vector<OpIndex> follows;
  int priority = 0;
  // Operations that name the same stream have the same number here.
  std::optional<std::size_t> named_stream{};
};

struct StreamAssignment {
  // A sequence of operations that run in order. A runner maps it to a device's stream or to
  // threads.
  struct LogicalStream {
    int priority = 0;
    std::optional<std::size_t> named_stream;
    std::vector<OpIndex> steps{};
  };

  struct Step {
    std::size_t stream = 0;
    // This is the step's index within its stream.
    std::size_t place = 0;
    // These are the steps on other streams that this step waits for. None is implied by another, or
    // by an earlier wait of this stream.
    std::vector<OpIndex> waits{};
    bool is_awaited = false;
    // This is the number of operations on the longest path from this step to the end.
    std::size_t rank = 0;
  };

  // Assigns the operations to at most `limit` streams of each priority, and to one more for each
  // stream that they name.
  static StreamAssignment of(std::span<const NodeSpec> nodes, std::size_t limit);

  std::vector<LogicalStream> streams;
  std::vector<Step> steps;
};

// Computes, with vector clocks, the order that an assignment's streams and waits really enforce. It
// does not look at the dependencies that they were meant to enforce.
class HappensBefore {
 public:
  HappensBefore() = default;
  explicit HappensBefore(const StreamAssignment& assignment);

  // Adds the next step, and returns those of `waits` that are not already implied.
  std::vector<OpIndex> add(std::size_t stream, std::span<const OpIndex> waits);
  // Returns true if `earlier` is sure to end before `later` begins, or if they are the same step.
  [[nodiscard]] bool holds(OpIndex earlier, OpIndex later) const;

 private:
  // For each stream, a clock holds one more than the index of its last step that is sure to have
  // ended.
  using Clock = std::vector<OpIndex>;

  [[nodiscard]] bool has_seen(const Clock& clock, OpIndex step) const;

  std::vector<std::size_t> streams_;
  std::vector<Clock> clocks_;
  std::vector<std::optional<OpIndex>> tails_;
};

}  // namespace headrace::graph
