// Orders a call after the work that the frameworks have queued. Every function needs the GIL.
//
// A device reads and writes pinned memory in the order of a stream, as in
// `copy_(non_blocking=True)`, so a pinned tensor may not have its values yet. Pageable memory
// always has, and waits for nothing.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <vector>

#include "bindings.h"

namespace headrace::python {

// Lists tensors that may be pinned. Those on a device are ignored.
struct MaybePinned {
  std::span<const Tensor> tensors{};
  bool known_pinned = false;
};

// Returns a device's name as a Python string, which lives for good.
nb::handle name_of(Device device);

// Returns each framework's current stream on a device that one of its tensors is on.
std::vector<Stream> current_streams(Device device);

// Returns the current stream of each device in use, if any of these tensors is pinned.
std::vector<Stream> streams_to_follow(std::initializer_list<MaybePinned> ends);

// Blocks until the work that is now queued on these streams has ended.
void synchronize(std::span<const Stream> streams);

// Says where work runs and what it waits for. It runs on `stream`, which is None, an `hr.Stream` or
// a framework's stream. It follows what the frameworks have queued on `device`, and if `ends` have
// pinned memory, what they have queued on every device.
Order order_for(nb::handle stream, std::optional<Device> device,
                std::initializer_list<MaybePinned> ends = {});

void bind_ordering(nb::module_& module);

}  // namespace headrace::python
