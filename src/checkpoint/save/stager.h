#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/save/device_stager.h"
#include "checkpoint/save/save_plan.h"
#include "checkpoint/save/save_resources.h"
#include "headrace/checkpointer.h"

namespace headrace {

inline constexpr std::size_t usual_chunk_bytes = 1 << 20;

// A range of a file, and the staging block that holds its bytes.
struct StagedBlock {
  FileRange range;
  Block block;
  // The copies from devices that are still filling the block.
  std::vector<Task> device_copies{};
};

// Waits for the library's pending writes to the plan's host tensors. Throws unless `uses` has a
// stream for each of the plan's devices.
void prepare_to_read(const SavePlan& plan, std::span<const DeviceUse> uses);

// Throws if a write may have got past the tensor's guard. Call it after the last read.
void check_guard(const WriteItem& item);

// Copies a state's bytes, as they were when `save` was called, into staging blocks, and checksums
// them.
class Stager {
 public:
  // Receives each block when it has been filled. It is called on any thread.
  using Sink = std::function<void(StagedBlock)>;

  // Sets the offsets in the plan. A save on several ranks has two stagers. `other_stager_bytes` is
  // 0 for the first, and the first's `staging_bytes()` for the second. It is empty on one rank.
  Stager(SavePlan plan, std::span<const DeviceUse> uses, const CheckpointerOptions& options,
         SaveResources& resources, std::optional<std::size_t> other_stager_bytes);

  [[nodiscard]] std::size_t staging_bytes() const noexcept { return staging_bytes_; }
  [[nodiscard]] const SavePlan& plan() const noexcept { return plan_; }
  [[nodiscard]] std::size_t chunk_bytes() const noexcept { return chunk_bytes_; }

  // Copies the tensors that the caller may change next, and starts to copy the rest in the
  // background. `holds` must keep this object alive. It and the sink are released when everything
  // is staged.
  void start(SaveResources& resources, const Sink& sink, const std::shared_ptr<const void>& holds);

  // This is called, on any thread, if some block will never go to the sink.
  std::function<void()> on_failure = [] {};

  // These two do what the methods of Checkpointer do.
  void fence(std::span<const Stream> streams);
  [[nodiscard]] bool fence_ready(std::chrono::nanoseconds timeout) const;

  // Checksums the bytes that came from devices. Call it, on any thread, after the copies into the
  // block have ended.
  void checksum_device_bytes(const StagedBlock& staged);

  // These block until every block has gone to the sink. The second also frees device memory.
  void await_staged() const { taken_.settle(); }
  void settle();
  // Throws if a copy failed or a tensor changed too early. Call it after every block has been
  // checksummed.
  void verify() const;
  // Returns the lowest index, in the whole state, of a parameter that holds NaN. Call it after
  // `verify`.
  [[nodiscard]] std::optional<std::size_t> first_with_nan() const noexcept {
    return first_with_nan_ == SIZE_MAX ? std::nullopt : std::optional(first_with_nan_.load());
  }
  [[nodiscard]] const std::vector<std::uint64_t>& checksums(std::size_t file) const {
    return checksums_[file];
  }

 private:
  struct Queue {
    std::vector<FileRange> ranges;
    std::mutex mutex;  // It is held until the next range has its block, if the order matters.
    std::size_t next = 0;
  };

  void cut_ranges(std::optional<std::size_t> budget, std::optional<std::size_t> other_stager_bytes);
  void order_ranges();
  void order_for_upload(std::size_t budget, std::optional<std::size_t> other_stager_bytes);
  [[nodiscard]] std::size_t block_bytes_for(const FileRange& range) const;
  void stage_all(Queue& queue, const Sink& sink);
  Block acquire_block(const FileRange& range);
  StagedBlock stage(const FileRange& range, Block block);
  void gather_on_host(const StagedBlock& staged);
  void gather_from_devices(StagedBlock& staged);
  void note_nan(const WriteItem& item) noexcept;

  SavePlan plan_;
  Owners owners_;
  std::shared_ptr<Pool> pool_;
  std::deque<DeviceStager> devices_;

  std::size_t block_bytes_ = 0;
  std::size_t chunk_bytes_ = 0;
  std::size_t staging_bytes_ = 0;
  // Another stager holds the same tensors, and their write guards stay until both have released
  // them.
  bool shares_owners_;
  // The ranges take their blocks in the order of the files' bytes.
  bool is_in_file_order_ = false;
  Queue at_call_;
  // These ranges come from a device buffer that is freed when `save` returns.
  Queue queued_at_call_;
  Queue later_;
  std::vector<std::vector<std::uint64_t>> checksums_;
  std::atomic<std::size_t> first_with_nan_ = SIZE_MAX;

  // A failure on the caller's thread.
  std::exception_ptr failure_;
  std::vector<Task> copying_;
  // Ends when every range is staged or queued on its device.
  Task queued_;
  // Ends when nothing reads the caller's tensors any more.
  Task taken_;
  // The host waits for this at the fence. It is one of the two tasks above, or empty.
  Task fence_;
};

}  // namespace headrace
