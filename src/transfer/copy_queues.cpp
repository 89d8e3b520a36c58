#include "transfer/copy_queues.h"

namespace headrace {
namespace {

constexpr std::size_t short_copy_bytes = 16 << 20;

}  // namespace

CopyQueue CopyQueue::of(hr_direction direction, std::size_t bytes) noexcept {
  return {direction, direction != HR_WITHIN_DEVICE && bytes <= short_copy_bytes};
}

const char* CopyQueue::name() const noexcept {
  if (direction == HR_WITHIN_DEVICE) return "copy";
  return direction == HR_TO_HOST ? "offload" : "reload";
}

Stream side_stream(Device device, CopyQueue queue) {
  return per_queue<Stream>(device, queue, device, 0, queue.name());
}

std::vector<Task> marks_on(std::span<const Stream> streams, const Stream* own) {
  std::vector<Task> marks;
  for (const Stream& stream : streams) {
    if (own == nullptr || stream != *own) marks.push_back(submit(stream, {}));
  }
  return marks;
}

}  // namespace headrace
