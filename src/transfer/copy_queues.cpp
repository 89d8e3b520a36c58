#include "transfer/copy_queues.h"

#include <map>
#include <mutex>
#include <tuple>

#include "base/process.h"

namespace headrace {
namespace {

constexpr std::size_t short_copy_bytes = 16 << 20;

struct SideStreams {
  std::mutex mutex;
  std::map<std::tuple<const hr_backend*, int, CopyQueue>, Stream> streams;
};

}  // namespace

CopyQueue CopyQueue::of(hr_direction direction, std::size_t bytes) noexcept {
  return {direction, direction != HR_WITHIN_DEVICE && bytes <= short_copy_bytes};
}

const char* CopyQueue::name() const noexcept {
  if (direction == HR_WITHIN_DEVICE) return "copy";
  return direction == HR_TO_HOST ? "offload" : "reload";
}

Stream side_stream(Device device, CopyQueue queue) {
  auto& side = per_process<SideStreams>();
  const std::scoped_lock lock(side.mutex);
  return side.streams
      .try_emplace({&device.backend(), device.index(), queue}, device, 0, queue.name())
      .first->second;
}

std::vector<Task> marks_on(std::span<const Stream> streams, const Stream* own) {
  std::vector<Task> marks;
  for (const Stream& stream : streams) {
    if (own == nullptr || stream != *own) marks.push_back(submit(stream, {}));
  }
  return marks;
}

}  // namespace headrace
