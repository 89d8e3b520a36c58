// Copies between a device and the host. They are split into chunks, so that an urgent copy can
// overtake them. Pageable memory is staged through a pinned pool, so that no vendor call becomes
// synchronous.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "headrace/stream.h"
#include "headrace/task.h"
#include "transfer/box.h"
#include "transfer/copy_queues.h"

namespace headrace {

// Says how many of the host tensors are pinned.
enum class Pinned : std::uint8_t { none, some, all };

struct HostDeviceCopy {
  Stream stream;  // This is a stream of the device.
  CopyQueue queue;
  Pinned pinned;
  std::vector<Task> after;
  std::shared_ptr<const void> holds;
};

Task start_host_device_copy(std::span<const Box> boxes, HostDeviceCopy transfer);

}  // namespace headrace
