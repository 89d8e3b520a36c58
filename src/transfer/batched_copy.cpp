#include "transfer/batched_copy.h"

#include <utility>

#include "simd/kernels.h"
#include "transfer/bounce_copy.h"
#include "transfer/runs.h"

namespace headrace {

Op batch_op(Device device, hr_direction direction, std::vector<hr_box> boxes) {
  if (boxes.empty()) return {};
  const bool needs_bounce = has_many_short_runs(device, boxes);
  auto enqueue = [device, direction, needs_bounce, boxes = std::move(boxes)](hr_stream stream) {
    if (const auto batched = device.backend().copy_boxes) {
      return device.check(batched(device.index(), stream, direction, boxes.data(), boxes.size()));
    }
    (needs_bounce ? bounce_copy : copy_each_run)(device, stream, direction, boxes);
  };
  return {.enqueue = std::move(enqueue), .blocks = needs_bounce};
}

void copy_now(const std::vector<hr_box>& boxes, bool bypass_cache) {
  simd::kernels().copy_boxes(boxes.data(), boxes.size(), bypass_cache);
}

}  // namespace headrace
