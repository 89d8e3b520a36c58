// Work on a stream that is capturing a graph, ours or a framework's. It does not run now, so it
// bypasses the scheduler, and is ordered by its place in that stream alone.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "headrace/op.h"

namespace headrace {

bool is_capturing(const StreamState& stream);

// The stream on which a call for `device` has to be captured, if it is made within a capture.
// `named` is the one that it asks for, and `callers` are those that it follows.
std::optional<Stream> capturing_stream(Device device, const std::optional<Stream>& named,
                                       std::span<const Stream> callers);

// Puts `op` in the graph, which keeps what it holds. The task can order other streams of the same
// capture, and never ends.
Task record(const Stream& stream, const Op& op);

// Keeps something until the graph that `stream` is capturing is gone.
void retain_in_graph(const Stream& stream, std::shared_ptr<const void> object);

}  // namespace headrace
