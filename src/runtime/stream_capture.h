// Records work on a stream that the library or a framework is capturing into a graph. Such work
// does not run now, so it bypasses the scheduler, and only its place in the stream orders it.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "headrace/op.h"

namespace headrace {

bool is_capturing(const StreamState& stream);

// Returns the stream on which a call for `device` must be captured, or nothing if no capture is
// active. `named` is the stream that the call asks for, and `callers` are the streams that it waits
// for.
std::optional<Stream> capturing_stream(Device device, const std::optional<Stream>& named,
                                       std::span<const Stream> callers);

// Adds `op` to the graph, which keeps `op.holds` alive. The task never ends, but other streams of
// the same capture can be ordered after it.
Task record(const Stream& stream, const Op& op);

// Keeps `object` alive until the graph that `stream` is capturing is destroyed.
void retain_in_graph(const Stream& stream, std::shared_ptr<const void> object);

}  // namespace headrace
