// This file declares the channel for a group's calls on host tensors.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <tuple>

#include "comm/channel/call_log.h"
#include "comm/channel/call_queue.h"
#include "comm/common/group_status.h"
#include "comm/common/request.h"

namespace headrace {

// Runs a group's calls on host memory, either inline or on streams. It must be owned by a
// shared_ptr.
class HostChannel : public std::enable_shared_from_this<HostChannel> {
 public:
  HostChannel(std::unique_ptr<Engine> engine, Members members, GroupOptions options);

  GroupStatus status;
  const Engine::Traits traits;

  Task start(const Request& request, const CallOptions& options, std::shared_ptr<int> sender = {});
  // Blocks until every rank has reached the same collective, without moving its data.
  void meet_at(const Request& request, std::optional<std::chrono::nanoseconds> timeout);
  // Adds a collective on a device to `device_log`, in its order among the host's collectives, and
  // returns its number there.
  std::uint64_t log_collective(std::shared_ptr<const LoggedCall> call);
  [[nodiscard]] const std::shared_ptr<CallLog>& device_log() const noexcept { return device_log_; }
  // Returns a log for the messages of one peer and direction on a device. This channel must outlive
  // it.
  std::shared_ptr<CallLog> new_message_log();
  // Queues a local op behind the collectives so far.
  Task append(Op op, const Order& order);

  // Throws if the group has failed, or if the engine has detected a failure. Across machines, that
  // reads the store.
  void check();
  void close();

 private:
  // Describes a call that has not run yet. `moves_data` is false for `meet_at`.
  struct PendingCall {
    const Request* request;
    bool moves_data;
    std::optional<std::chrono::nanoseconds> timeout;
    std::shared_ptr<int> sender{};
    std::uint64_t logged_before = 0;  // These collectives on a device are compared first.
  };
  struct Queued;

  // Queues the messages of one direction, peer and tag. Each route has a thread, so that none
  // blocks another.
  struct Route {
    std::tuple<Operation, int, int> key;
    CallQueue queue{};
  };

  std::unique_lock<std::mutex> lock_collectives();
  Task start_collective(PendingCall pending, const CallOptions& options);
  Task start_message(const PendingCall& pending, const CallOptions& options);
  Task enqueue(const PendingCall& pending, CallQueue& queue, const Order& order);
  void await_dependencies(const Request& request, const Task& last, const Order& order) const;

  void run_inline(const PendingCall& pending, Engine& engine);
  void run(const PendingCall& pending, Engine& engine);
  void exchange_header(const PendingCall& pending, Engine& engine, Call& call) const;
  std::shared_ptr<Engine> engine();

  std::mutex calling_;  // It is held for the whole of an inline collective.
  std::atomic<std::thread::id> inline_thread_;
  CallQueue collectives_;

  std::mutex mutex_;
  std::list<Route> routes_;
  std::shared_ptr<Engine> engine_;  // It is reset only under both mutexes.
  std::shared_ptr<CallLog> device_log_;
};

}  // namespace headrace
