// The streams and staging memory that copies use when the caller names none.
#pragma once

#include <compare>
#include <cstddef>
#include <span>
#include <vector>

#include "headrace/backend.h"
#include "headrace/op.h"
#include "headrace/stream.h"

namespace headrace {

// Copies in different lanes do not queue behind each other: uploads and downloads overlap, and a
// short copy, such as a loss or the next batch, passes a long one.
struct CopyQueue {
  hr_direction direction = HR_WITHIN_DEVICE;
  bool is_short = false;

  static CopyQueue of(hr_direction direction, std::size_t bytes) noexcept;
  [[nodiscard]] const char* name() const noexcept;
  auto operator<=>(const CopyQueue&) const = default;
};

Stream side_stream(Device device, CopyQueue queue);

// Tasks that end when the work now on `streams` has, leaving out `own`, which needs none.
std::vector<Task> marks_on(std::span<const Stream> streams, const Stream* own = nullptr);

}  // namespace headrace
