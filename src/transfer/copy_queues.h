// The side streams on which copies run when the caller names no stream.
#pragma once

#include <compare>
#include <cstddef>
#include <map>
#include <mutex>
#include <span>
#include <tuple>
#include <vector>

#include "base/process.h"
#include "headrace/backend.h"
#include "headrace/op.h"
#include "headrace/stream.h"

namespace headrace {

// Identifies one of a device's queues of copies. Copies in different queues do not wait for each
// other. So uploads overlap downloads, and a short copy, such as a loss value, overtakes a long
// one.
struct CopyQueue {
  hr_direction direction = HR_WITHIN_DEVICE;
  bool is_short = false;

  static CopyQueue of(hr_direction direction, std::size_t bytes) noexcept;
  [[nodiscard]] const char* name() const noexcept;
  auto operator<=>(const CopyQueue&) const = default;
};

// Returns this process's T for one queue of one device. The first call constructs it from `args`.
template <typename T, typename... Args>
T& per_queue(Device device, CopyQueue queue, Args... args) {
  using Map = std::map<std::tuple<const hr_backend*, int, CopyQueue>, T>;
  auto& [mutex, all] = per_process<std::pair<std::mutex, Map>>();
  const std::scoped_lock lock(mutex);
  return all.try_emplace({&device.backend(), device.index(), queue}, args...).first->second;
}

// Returns the stream of that queue, which is created on first use.
Stream side_stream(Device device, CopyQueue queue);

// Returns tasks that end when the work now queued on `streams` has ended. It skips `own`, the
// stream on which the caller will queue its work.
std::vector<Task> marks_on(std::span<const Stream> streams, const Stream* own = nullptr);

}  // namespace headrace
