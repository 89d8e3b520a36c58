#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/save/device_stager.h"
#include "checkpoint/save/save_plan.h"
#include "checkpoint/save/save_resources.h"
#include "headrace/checkpointer.h"

namespace headrace {

// A slice in its staging block.
struct Staged {
  Slice slice;
  Block block;
  std::vector<Task> arrivals{};  // copies from devices that are still filling it
};

// Throws unless `uses` has a stream for each device of the layout, and waits for our own pending
// ops on its host tensors.
void prepare_to_read(const Layout& layout, std::span<const DeviceUse> uses);

// Brings a state's bytes, as they were at the call, into staging blocks, and checksums them.
class Snapshot {
 public:
  // Takes each block as it is filled, on any thread.
  using Sink = std::function<void(Staged)>;

  // Fixes the layout. If the save has another snapshot, `staged_beside` is what that has taken of
  // the crew's pool so far.
  Snapshot(Layout layout, std::span<const DeviceUse> uses, const CheckpointerOptions& options,
           SaveResources& resources, std::optional<std::size_t> staged_beside);

  [[nodiscard]] std::size_t staging_bytes() const noexcept { return staging_bytes_; }
  [[nodiscard]] std::size_t block_count() const noexcept {
    return at_call_.slices.size() + queued_at_call_.slices.size() + later_.slices.size();
  }
  // Whether it is all on the host, and can be staged with no block coming back meanwhile.
  [[nodiscard]] bool fits_at_once() const noexcept { return fits_at_once_; }
  // Spent on filling blocks so far, without the time to get them.
  [[nodiscard]] std::chrono::nanoseconds copy_time() const noexcept {
    return std::chrono::nanoseconds(copy_nanoseconds_.load());
  }
  [[nodiscard]] const Layout& layout() const noexcept { return layout_; }
  [[nodiscard]] std::size_t chunk_bytes() const noexcept { return chunk_bytes_; }

  // Blocks while it copies what the caller may change next, and starts on the rest. The sink, and
  // `holds`, which must keep this object alive, are dropped when all is staged.
  void take(SaveResources& resources, const Sink& sink, const std::shared_ptr<const void>& holds);

  // See Checkpointer.
  void fence(std::span<const Stream> streams);
  [[nodiscard]] bool fence_ready(std::chrono::nanoseconds timeout) const;

  // Call once a block's arrivals have ended: checksums what came from devices. Thread-safe.
  void inspect(const Staged& staged);

  // Blocks until every block has gone to the sink, and gives back device memory.
  void settle();
  // Once every block has been inspected: throws unless the snapshot is whole and untorn.
  void verify() const;
  // After that too: the lowest index, in the whole state, of a parameter that holds NaN.
  [[nodiscard]] std::optional<std::size_t> first_with_nan() const noexcept {
    return first_with_nan_ == SIZE_MAX ? std::nullopt : std::optional(first_with_nan_.load());
  }
  [[nodiscard]] const std::vector<std::uint64_t>& checksums(std::size_t file) const {
    return checksums_[file];
  }

 private:
  struct Queue {
    std::vector<Slice> slices;
    std::atomic<std::size_t> next = 0;
  };

  void cut_slices(std::optional<std::size_t> budget, std::optional<std::size_t> staged_beside);
  void order_slices();
  [[nodiscard]] std::size_t block_bytes_for(const Slice& slice) const;
  void check_guards() const;
  void work_off(Queue& queue, const Sink& sink);
  Staged stage(const Slice& slice);
  void gather_on_host(const Staged& staged);
  void gather_from_devices(Staged& staged);
  void note_nan(const Stored& stored) noexcept;

  Layout layout_;
  Owners owners_;
  std::shared_ptr<Pool> pool_;
  std::deque<DeviceSnapshot> devices_;

  std::size_t block_bytes_ = 0;
  std::size_t chunk_bytes_ = 0;
  std::size_t staging_bytes_ = 0;
  bool fits_at_once_ = false;
  bool shares_owners_;  // with another snapshot, whose guards go only when both have let go
  std::atomic<std::int64_t> copy_nanoseconds_ = 0;
  Queue at_call_;
  Queue queued_at_call_;  // on a device whose buffer goes back when `save` returns
  Queue later_;
  std::vector<std::vector<std::uint64_t>> checksums_;
  std::atomic<std::size_t> first_with_nan_ = SIZE_MAX;

  std::exception_ptr failure_;  // on the caller's thread
  std::vector<Task> copying_;
  Task queued_;  // every slice is staged, or on a device's queue
  Task taken_;   // nothing reads the caller's tensors any more
  Task fence_;   // what the host waits for at the fence: one of those two, or nothing
};

}  // namespace headrace
