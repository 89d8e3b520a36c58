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

#include "comm/channel/call_queue.h"
#include "comm/common/group_status.h"
#include "comm/common/request.h"

namespace headrace {

// Runs a group's calls on host memory, either inline or on streams. It must be owned by a
// shared_ptr.
class HostChannel : public std::enable_shared_from_this<HostChannel> {
 public:
  // The group's own messages use this tag, which no user can pass.
  static constexpr int private_tag = -1;

  HostChannel(std::unique_ptr<Engine> engine, Members members, GroupOptions options);

  GroupStatus status;
  const Engine::Traits traits;

  Task start(const Request& request, const CallOptions& options, std::shared_ptr<int> sender = {});
  // Checks that the other ranks make the same call, without moving its data. A call on a device
  // uses this to find a dead, late or mismatched rank, at no cost to the device.
  Task announce(const Request& request, const CallOptions& options);
  // Queues a local op behind the collectives so far.
  Task append(Op op, const Order& order);

  // Throws if the group has failed, or if the engine has detected a failure.
  void check();
  void close();

 private:
  // Describes a call that has not run yet. `moves_data` is false for an announcement.
  struct PendingCall {
    const Request* request;
    bool moves_data;
    std::optional<std::chrono::nanoseconds> timeout;
    std::shared_ptr<int> sender{};
  };
  struct Queued;

  // Queues the messages of one direction, peer and tag. Each route has a thread, so that none
  // blocks another.
  struct Route {
    std::tuple<Operation, int, int> key;
    CallQueue queue{};
  };

  Task start_collective(const PendingCall& pending, const CallOptions& options);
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
};

}  // namespace headrace
