// NCCL's ABI over the simulated driver, for ranks that are threads of one process.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "nccl/abi.h"
#include "sim/core/network.h"
#include "sim/core/queues.h"
#include "sim/core/rules.h"
#include "sim/gpu/current_device.h"
#include "sim/nccl/arithmetic.h"
#include "sim/nccl/communicator.h"

namespace headrace::sim {
namespace {

using nccl::Handle;
using nccl::Operator;
using nccl::Result;
using nccl::Type;
using nccl::result::in_progress;
using nccl::result::success;

constexpr int library_version = 22809;
constexpr Result invalid_usage = 5;

struct Library {
  std::mutex mutex;              // held through each call, except while it waits for the device
  std::uintptr_t next_name = 1;  // never reused, so that a stale handle is noticed
  std::map<std::uintptr_t, std::weak_ptr<World>> worlds;
  std::map<Handle, Communicator> communicators;
};

// The sends and receives since this thread's ncclGroupStart.
struct Batch {
  bool open = false;
  bool spoiled = false;
  Handle handle = nullptr;
  Handle stream = nullptr;
  std::vector<Transfer> transfers{};
};

thread_local Batch batch;
thread_local std::string last_error;
thread_local int device_to_await = -1;  // once the mutex is free

void require(bool condition, const char* otherwise) {
  if (!condition) refuse(Refusal::invalid_value, otherwise);
}

Communicator& communicator_of(Handle handle) {
  const auto found = the<Library>().communicators.find(handle);
  require(found != the<Library>().communicators.end(), "a communicator is freed or unknown");
  return found->second;
}

Communicator& communicator_for_work(Handle handle) {
  Communicator& communicator = communicator_of(handle);
  require(current_device() == communicator.device, "a communicator's device is not current");
  return communicator;
}

// The real library would wait for the graph. So would its abort, but only after it has taken
// effect.
Communicator& communicator_to_end(Handle handle) {
  Communicator& communicator = communicator_of(handle);
  require(!communicator.is_in_a_graph(), "a communicator is ended while a graph refers to it");
  return communicator;
}

// `finish` gets what every rank has brought.
template <typename Finish>
Result collective(Communicator& on, Handle stream, std::span<const std::byte> brought,
                  Finish finish) {
  require(!batch.open, "a collective in a group is not simulated");
  on.begin({{World::ring}, stream, [world = on.world, rank = on.rank, brought, finish] {
              if (const auto all = world->meet(rank, brought)) finish(*all);
            }});
  return in_progress;
}

Result launch(const Batch& ended) {
  if (ended.transfers.empty()) return success;
  Communicator& on = communicator_for_work(ended.handle);
  std::vector<World::Connection> ways;
  ways.reserve(ended.transfers.size());
  for (const Transfer& each : ended.transfers) {
    ways.push_back(each.sends ? std::pair(on.rank, each.peer) : std::pair(each.peer, on.rank));
  }
  on.begin({ways, ended.stream, [world = on.world, rank = on.rank, transfers = ended.transfers] {
              world->exchange(rank, transfers);
            }});
  return in_progress;
}

// Outside a group, a send or receive is a kernel of its own, which blocks its stream until the peer
// runs the other end.
Result transfer(bool sends, const void* data, std::size_t count, Type type, int peer, Handle handle,
                Handle stream) {
  Communicator& on = communicator_for_work(handle);
  require(peer >= 0 && peer < on.world->size, "there is no such peer");
  const Transfer added{sends, peer, on.claim(data, count, type)};
  if (!batch.open) return launch({.handle = handle, .stream = stream, .transfers = {added}});
  batch.handle = handle;
  batch.stream = stream;
  batch.transfers.push_back(added);
  return success;
}

// Freeing its buffers waits for the device.
Result free_communicator(Handle handle) {
  device_to_await = communicator_of(handle).device;
  the<Library>().communicators.erase(handle);
  return success;
}

constexpr Network network{.break_down =
                              [](int device, int code) {
                                const std::scoped_lock lock(the<Library>().mutex);
                                for (auto& [handle, communicator] : the<Library>().communicators) {
                                  if (communicator.device == device) communicator.break_down(code);
                                }
                              },
                          .communicators = []() -> std::uint64_t {
                            const std::scoped_lock lock(the<Library>().mutex);
                            return the<Library>().communicators.size();
                          }};

// The calls, by their names after "nccl".
namespace calls {

Result GetVersion(int* version) {
  *version = library_version;
  return success;
}

Result GetUniqueId(nccl::UniqueId* id) {
  const std::uintptr_t name = the<Library>().next_name++;
  std::memcpy(&id->bytes[id->bytes.size() - sizeof name], &name, sizeof name);
  return success;
}

Result CommInitRankConfig(Handle* handle, int size, nccl::UniqueId id, int rank,
                          const nccl::Config* config) {
  auto& library = the<Library>();
  std::uintptr_t name = 0;
  std::memcpy(&name, &id.bytes[id.bytes.size() - sizeof name], sizeof name);
  require(name > 0 && name < library.next_name, "this is not an id that was given out");
  require(config->blocking == 0, "a communicator that blocks cannot be aborted safely");
  auto world = library.worlds[name].lock();
  if (!world) library.worlds[name] = world = std::make_shared<World>(size);
  require(size == world->size && rank >= 0 && rank < size, "the ranks do not fit together");
  const int device = current_device();
  attach(network);
  *handle = reinterpret_cast<Handle>(library.next_name++);
  library.communicators.try_emplace(*handle, world, rank, device);
  return in_progress;
}

Result CommGetAsyncError(Handle handle, Result* state) {
  *state = communicator_of(handle).poll();
  return success;
}

Result CommFinalize(Handle handle) {
  communicator_to_end(handle).begin({});
  return in_progress;
}

Result CommDestroy(Handle handle) {
  require(communicator_to_end(handle).poll() == success,
          "a busy or broken communicator is destroyed");
  return free_communicator(handle);
}

Result CommAbort(Handle handle) {
  const Communicator& communicator = communicator_of(handle);
  communicator.world->abort(communicator.rank);
  return free_communicator(handle);
}

Result GroupStart() {
  require(!std::exchange(batch.open, true), "a group was left open");
  return success;
}

Result GroupEnd() {
  const Batch ended = std::exchange(batch, {});
  require(ended.open, "there is no group to end");
  return ended.spoiled ? invalid_usage : launch(ended);
}

Result AllReduce(const void* in, void* out, std::size_t count, Type type, Operator op,
                 Handle handle, Handle stream) {
  Communicator& on = communicator_for_work(handle);
  return collective(on, stream, on.claim(in, count, type),
                    [=, to = on.claim(out, count, type)](std::span<const Payload> all) {
                      reduce(type, op, all, 0, to);
                    });
}

Result Reduce(const void* in, void* out, std::size_t count, Type type, Operator op, int root,
              Handle handle, Handle stream) {
  Communicator& on = communicator_for_work(handle);
  const auto to = on.rank == root ? on.claim(out, count, type) : std::span<std::byte>();
  return collective(on, stream, on.claim(in, count, type),
                    [=](std::span<const Payload> all) { reduce(type, op, all, 0, to); });
}

Result ReduceScatter(const void* in, void* out, std::size_t count, Type type, Operator op,
                     Handle handle, Handle stream) {
  Communicator& on = communicator_for_work(handle);
  const auto to = on.claim(out, count, type);
  const std::size_t offset = static_cast<std::size_t>(on.rank) * to.size();
  return collective(on, stream,
                    on.claim(in, count * static_cast<std::size_t>(on.world->size), type),
                    [=](std::span<const Payload> all) { reduce(type, op, all, offset, to); });
}

Result Broadcast(const void* in, void* out, std::size_t count, Type type, int root, Handle handle,
                 Handle stream) {
  Communicator& on = communicator_for_work(handle);
  const auto to = on.claim(out, count, type);
  return collective(on, stream, on.rank == root ? on.claim(in, count, type) : to,
                    [=](std::span<const Payload> all) {
                      std::ranges::copy(all[static_cast<std::size_t>(root)], to.begin());
                    });
}

Result AllGather(const void* in, void* out, std::size_t count, Type type, Handle handle,
                 Handle stream) {
  Communicator& on = communicator_for_work(handle);
  const auto to = on.claim(out, count * static_cast<std::size_t>(on.world->size), type);
  return collective(on, stream, on.claim(in, count, type), [=](std::span<const Payload> all) {
    auto next = to.begin();
    for (const Payload& each : all) next = std::ranges::copy(each, next).out;
  });
}

Result Send(const void* in, std::size_t count, Type type, int peer, Handle handle, Handle stream) {
  return transfer(true, in, count, type, peer, handle, stream);
}

Result Recv(void* out, std::size_t count, Type type, int peer, Handle handle, Handle stream) {
  return transfer(false, out, count, type, peer, handle, stream);
}

}  // namespace calls

template <typename... Parameters, typename... Arguments>
Result answer(const std::string& name, Result (*call)(Parameters...),
              Arguments... arguments) noexcept {
  Result result = invalid_usage;
  try {
    enter(name);
    std::unique_lock lock(the<Library>().mutex);
    const Result given = call(arguments...);
    lock.unlock();
    if (device_to_await >= 0) the<Queues>().await_device(std::exchange(device_to_await, -1));
    return given;
  } catch (const VendorCode& thrown) {
    result = thrown.code;
  } catch (const Refusal&) {
    result = invalid_usage;
  }
  last_error = "the simulator refused " + name;
  if (name == "ncclGroupEnd") batch = {};
  batch.spoiled = batch.open;
  return result;
}

}  // namespace

#define HEADRACE_ANSWER(name, ...) \
  return answer("nccl" #name, calls::name __VA_OPT__(, ) __VA_ARGS__)

extern "C" {

Result ncclGetVersion(int* version) { HEADRACE_ANSWER(GetVersion, version); }
Result ncclGetUniqueId(nccl::UniqueId* id) { HEADRACE_ANSWER(GetUniqueId, id); }
Result ncclCommInitRankConfig(Handle* handle, int size, nccl::UniqueId id, int rank,
                              nccl::Config* config) {
  HEADRACE_ANSWER(CommInitRankConfig, handle, size, id, rank, config);
}
Result ncclCommGetAsyncError(Handle handle, Result* state) {
  HEADRACE_ANSWER(CommGetAsyncError, handle, state);
}
Result ncclCommFinalize(Handle handle) { HEADRACE_ANSWER(CommFinalize, handle); }
Result ncclCommDestroy(Handle handle) { HEADRACE_ANSWER(CommDestroy, handle); }
Result ncclCommAbort(Handle handle) { HEADRACE_ANSWER(CommAbort, handle); }
Result ncclGroupStart() { HEADRACE_ANSWER(GroupStart); }
Result ncclGroupEnd() { HEADRACE_ANSWER(GroupEnd); }
Result ncclAllReduce(const void* in, void* out, std::size_t count, Type type, Operator op,
                     Handle handle, Handle stream) {
  HEADRACE_ANSWER(AllReduce, in, out, count, type, op, handle, stream);
}
Result ncclReduce(const void* in, void* out, std::size_t count, Type type, Operator op, int root,
                  Handle handle, Handle stream) {
  HEADRACE_ANSWER(Reduce, in, out, count, type, op, root, handle, stream);
}
Result ncclReduceScatter(const void* in, void* out, std::size_t count, Type type, Operator op,
                         Handle handle, Handle stream) {
  HEADRACE_ANSWER(ReduceScatter, in, out, count, type, op, handle, stream);
}
Result ncclBroadcast(const void* in, void* out, std::size_t count, Type type, int root,
                     Handle handle, Handle stream) {
  HEADRACE_ANSWER(Broadcast, in, out, count, type, root, handle, stream);
}
Result ncclAllGather(const void* in, void* out, std::size_t count, Type type, Handle handle,
                     Handle stream) {
  HEADRACE_ANSWER(AllGather, in, out, count, type, handle, stream);
}
Result ncclSend(const void* in, std::size_t count, Type type, int peer, Handle handle,
                Handle stream) {
  HEADRACE_ANSWER(Send, in, count, type, peer, handle, stream);
}
Result ncclRecv(void* out, std::size_t count, Type type, int peer, Handle handle, Handle stream) {
  HEADRACE_ANSWER(Recv, out, count, type, peer, handle, stream);
}

const char* ncclGetErrorString(Result /*result*/) { return "simulated"; }
const char* ncclGetLastError(Handle /*handle*/) { return last_error.c_str(); }

}  // extern "C"
}  // namespace headrace::sim
