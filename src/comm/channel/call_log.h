// This file compares a rank's calls on a device with those of the other ranks, in batches.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "comm/channel/message_header.h"
#include "comm/common/group_status.h"

namespace headrace {

// Describes a call on a device, without keeping its tensors alive.
struct LoggedCall {
  LoggedCall(const Request& given, std::optional<std::chrono::nanoseconds> limit)
      : request(given, OwnedRequest::Keep::shapes), timeout(limit) {}

  OwnedRequest request;
  std::optional<std::chrono::nanoseconds> timeout;
};

// Lists the calls of one communicator that have yet to be compared with the other ranks' calls.
// A comparison goes through the host's engine, and finds dead, late and mismatched ranks. It costs
// the same for one call as for thousands, and the ranks need not batch their calls alike. This
// class is thread-safe, and has no thread: a comparison runs on the first thread that asks for it.
class CallLog {
 public:
  using Poll = std::function<void()>;

  CallLog(GroupStatus& status, const std::shared_ptr<Engine>& engine);

  // Whether a call is compared before its task ends. That is so in shared memory, where it takes
  // microseconds.
  const bool is_eager;
  // No rank leaves a call for much longer than this before it starts to compare it.
  const std::chrono::milliseconds period;

  // Appends a call, and returns its number, which counts from 1. The host's engine is not used for
  // it until `after` has ended.
  std::uint64_t add(std::shared_ptr<const LoggedCall> call, Task after);
  [[nodiscard]] std::uint64_t added() const noexcept { return added_; }
  [[nodiscard]] bool is_compared(std::uint64_t number) const noexcept {
    return compared_ >= number;
  }
  // Blocks until the calls up to `number` have been compared, and calls `poll` while it waits. If a
  // comparison fails, the group fails and this throws.
  void compare_through(std::uint64_t number, const Poll& poll = {});

 private:
  struct Entry {
    std::shared_ptr<const LoggedCall> call;
    Task after;
  };
  using Batch = std::span<const std::shared_ptr<const LoggedCall>>;

  void compare_batch(std::unique_lock<std::mutex>& lock, const Poll& poll);
  // These three handle the first calls of a batch, and return how many that was, at least one.
  std::size_t compare_collectives(Batch batch, Engine& engine, const Poll& poll) const;
  std::size_t send_headers(Batch batch, Engine& engine, const Poll& poll) const;
  std::size_t check_headers(Batch batch, Engine& engine, const Poll& poll);
  // Runs `call` on behalf of `logged`. It reads or writes the whole of `data`.
  template <typename Data>
  void exchange(Call call, Data& data, const LoggedCall& logged, Engine& engine,
                const Poll& poll) const;

  GroupStatus& status_;
  std::weak_ptr<Engine> engine_;
  std::atomic<std::uint64_t> added_ = 0;
  std::atomic<std::uint64_t> compared_ = 0;

  std::mutex mutex_;
  std::condition_variable batch_ended_;
  std::deque<Entry> entries_;
  bool is_comparing_ = false;
  // These headers arrived before their receives were made. Only the comparing thread uses them.
  std::deque<MessageHeader> early_headers_;
};

}  // namespace headrace
