#include "comm/channel/device_communicator.h"

#include <array>
#include <bit>
#include <optional>
#include <string>

#include "comm/channel/device_wait.h"
#include "comm/channel/engine_registry.h"
#include "headrace/collectives.h"
#include "headrace/memory.h"

namespace headrace {
namespace {

// Collectives are on the critical path of every rank, so their streams have priority over the
// computation.
constexpr int high_priority = -1;

struct UniqueId {
  std::uint64_t size = 0;
  std::array<char, HR_TICKET_BYTES> bytes{};

  void issue(Device device) {
    size = engine_factory_of(device)->unique_id(device).copy(bytes.data(), bytes.size());
  }
  [[nodiscard]] std::string text() const { return {bytes.data(), size}; }
};

Tensor tensor_of(const std::shared_ptr<UniqueId>& unique_id) {
  return Tensor::over(unique_id.get(), DType::u8, {sizeof(UniqueId)}, {}, unique_id);
}

std::shared_ptr<Engine> open_engine(HostChannel& host, const Request& request,
                                    const UniqueId& unique_id, int rank, int size,
                                    std::optional<std::chrono::nanoseconds> timeout) {
  DeviceWait wait(host, request, timeout);
  std::shared_ptr<Engine> engine = engine_factory_of(request.device())
                                       ->open(request.device(), unique_id.text(), rank, size, wait);
  host.status.abort_on_failure(engine);
  return engine;
}

}  // namespace

DeviceCommunicator::DeviceCommunicator(Device device, std::shared_ptr<HostChannel> host,
                                       std::shared_ptr<CallLog> calls)
    : queue(device, high_priority),
      log(std::move(calls)),
      watchdog(std::make_shared<Watchdog>(std::move(host), log)),
      device_(device) {}

std::shared_ptr<DeviceCommunicator> DeviceCommunicator::for_collectives(
    const std::shared_ptr<HostChannel>& host, const Request& request, const CallOptions& options) {
  const Members& members = host->status.members;
  auto communicator =
      std::make_shared<DeviceCommunicator>(request.device(), host, host->device_log());
  host->meet_at(request, options.timeout);
  host->status.or_fail([&] {
    const auto unique_id = std::make_shared<UniqueId>();
    const Tensor bytes = tensor_of(unique_id);
    Request id_transfer{Operation::broadcast};
    (members.rank == 0 ? id_transfer.in : id_transfer.out) = {&bytes, 1};
    if (members.rank == 0) unique_id->issue(request.device());
    host->start(id_transfer, {.blocking = true, .timeout = options.timeout});
    communicator->engine =
        open_engine(*host, request, *unique_id, members.rank, members.size(), options.timeout);
  });
  return communicator;
}

std::shared_ptr<DeviceCommunicator> DeviceCommunicator::for_messages(
    const std::shared_ptr<HostChannel>& host, const Request& request, const CallOptions& options) {
  const bool sends = request.operation == Operation::send;
  const auto unique_id = std::make_shared<UniqueId>();
  const Tensor bytes = tensor_of(unique_id);
  Request id_transfer{.operation = request.operation, .peer = request.peer, .tag = private_tag};
  (sends ? id_transfer.in : id_transfer.out) = {&bytes, 1};
  auto communicator =
      std::make_shared<DeviceCommunicator>(request.device(), host, host->new_message_log());
  if (sends) host->status.or_fail([&] { unique_id->issue(request.device()); });

  const auto open = [host, communicator, unique_id, sends, timeout = options.timeout,
                     kept = std::make_shared<OwnedRequest>(request, OwnedRequest::Keep::shapes)] {
    host->status.or_fail([&] {
      communicator->engine = open_engine(*host, **kept, *unique_id, sends ? 0 : 1, 2, timeout);
    });
  };
  communicator->opened =
      submit(communicator->watchdog->stream,
             {.after = {host->start(id_transfer, {.timeout = options.timeout})}, .run = open});
  return communicator;
}

Tensor DeviceCommunicator::scratch_of(std::size_t bytes) {
  if (bytes == 0) return {};
  if (scratch_.empty() || scratch_.back().bytes() < bytes) {
    scratch_.push_back(
        empty(DType::u8, {static_cast<std::int64_t>(std::bit_ceil(bytes))}, device_));
  }
  return scratch_.back();
}

}  // namespace headrace
