// Captures streams into graphs. Call these functions inside Context::enter.
#pragma once

#include <memory>

#include "gpu/context.h"

namespace headrace::gpu {

// Returns true if the stream is capturing, even if that capture has been invalidated. It throws for
// the legacy default stream while a blocking stream is capturing, since any use of it would break
// that capture. The query itself breaks nothing.
bool is_capturing(const Context& context, Handle stream);
// Throws if the stream is capturing. Call it before work that a graph cannot hold.
void refuse_capture(const Context& context, Handle stream);

void begin_capture(const Context& context, Handle stream);
// Holds `kept` until the stream's capture, and every replay of it, is gone. It may be dropped on
// the driver's own thread, which must neither block nor call the vendor.
void keep_with_capture(const Context& context, Handle stream, std::shared_ptr<void> kept);
// Ends the stream's capture, and returns an executable graph.
Handle end_capture(const Context& context, Handle stream);

}  // namespace headrace::gpu
