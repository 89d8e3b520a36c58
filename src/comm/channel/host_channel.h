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

// Runs a group's calls on host memory, inline or on streams. Must be owned by a shared_ptr.
class HostChannel : public std::enable_shared_from_this<HostChannel> {
 public:
  // For the group's own messages, beside the user's tags.
  static constexpr int private_tag = -1;

  HostChannel(std::unique_ptr<Engine> engine, Members members, GroupOptions options);

  GroupStatus status;
  const Engine::Traits traits;

  Task start(const Request& request, const CallOptions& options, std::shared_ptr<int> sender = {});
  // Moves nothing, and only checks that the other ranks make the same call. That is how a call on a
  // device finds a rank that is dead, late or at odds, at no cost to the device.
  Task announce(const Request& request, const CallOptions& options);
  // Puts an op of this rank alone behind the collectives so far.
  Task append(Op op, const Order& order);

  // Throws if the group has failed, or the engine knows that it will.
  void check();
  void close();

 private:
  struct PendingCall {
    const Request* request;
    bool moves_data;
    std::optional<std::chrono::nanoseconds> timeout;
    std::shared_ptr<int> sender{};
  };
  struct Queued;

  // Messages of one direction, peer and tag. Each has a thread, so that none holds up another.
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

  std::mutex calling_;  // held through an inline collective
  std::atomic<std::thread::id> inline_thread_;
  CallQueue collectives_;

  std::mutex mutex_;
  std::list<Route> routes_;
  std::shared_ptr<Engine> engine_;  // dropped under both mutexes
};

}  // namespace headrace
