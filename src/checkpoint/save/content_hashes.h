// The hashes by which an incremental save tells whether a tensor has changed. hr_hash defines them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/save/save_plan.h"
#include "headrace/stream.h"
#include "headrace/task.h"

inline bool operator==(const hr_hash& a, const hr_hash& b) {
  return a.low == b.low && a.high == b.high;
}

namespace headrace {

// A sample is a few KiB of a tensor. One that differs shows cheaply that the tensor has changed.
enum class HashOf : std::uint8_t { whole, sample };

// Returns a digest of all but the bytes that makes two tensors equal in a file with this stem.
std::uint64_t identity_of(std::string_view stem, const WriteItem& item);

// The first says whether the stream's device has the hash kernel. The second says whether the
// tensor can be hashed, which on a device needs elements with no gaps between them.
bool can_hash(const Stream& stream);
bool can_hash(const Tensor& tensor);

// These read host tensors through their guards. The second uses several threads.
hr_hash hash_sample_on_host(const WriteItem& item);
std::vector<hr_hash> hash_on_host(std::span<const WriteItem* const> items);

// Hashes tensors of one device, in the order of a stream.
class DeviceHashes {
 public:
  struct Request {
    std::size_t position;  // In `items`.
    HashOf extent;
  };

  // Queues the kernel, which keeps `owners` alive.
  DeviceHashes(const Stream& stream, std::span<const WriteItem> items,
               std::vector<Request> requests, Owners owners);

  [[nodiscard]] const std::vector<Request>& requests() const noexcept { return requests_; }
  // Waits for the device, and returns one hash for each request.
  [[nodiscard]] std::span<const hr_hash> take() const;
  void settle() const { task_.settle(); }

 private:
  std::vector<Request> requests_;
  Tensor hashes_;
  Task task_;
};

}  // namespace headrace
