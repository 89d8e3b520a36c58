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

// Collectives are on the critical path of every rank, so they go before the computation.
constexpr int urgent = -1;

struct Ticket {
  std::uint64_t size = 0;
  std::array<char, HR_TICKET_BYTES> bytes{};

  void issue(Device device) {
    size = fabric_of(device)->ticket(device).copy(bytes.data(), bytes.size());
  }
  [[nodiscard]] std::string text() const { return {bytes.data(), size}; }
};

Tensor tensor_of(const std::shared_ptr<Ticket>& ticket) {
  return Tensor::over(ticket.get(), DType::u8, {sizeof(Ticket)}, {}, ticket);
}

std::shared_ptr<Engine> open_engine(HostChannel& host, const Request& request, const Ticket& ticket,
                                    int rank, int size,
                                    std::optional<std::chrono::nanoseconds> timeout) {
  Vigilance vigilance(host, request, timeout);
  std::shared_ptr<Engine> engine =
      fabric_of(request.device())->open(request.device(), ticket.text(), rank, size, vigilance);
  host.health.watch(engine);
  return engine;
}

}  // namespace

DeviceLink::DeviceLink(Device device) : line(device, urgent), device_(device) {}

std::shared_ptr<DeviceLink> DeviceLink::for_collectives(HostChannel& host, const Request& request,
                                                        const CallOptions& options) {
  const Members& members = host.health.members;
  const CallOptions blocking{.blocking = true, .timeout = options.timeout};
  auto link = std::make_shared<DeviceLink>(request.device());
  host.announce(request, blocking);
  host.health.or_fail([&] {
    const auto ticket = std::make_shared<Ticket>();
    const Tensor bytes = tensor_of(ticket);
    Request passing{Operation::broadcast};
    (members.rank == 0 ? passing.in : passing.out) = {&bytes, 1};
    if (members.rank == 0) ticket->issue(request.device());
    host.start(passing, blocking);
    link->engine =
        open_engine(host, request, *ticket, members.rank, members.size(), options.timeout);
  });
  return link;
}

std::shared_ptr<DeviceLink> DeviceLink::for_messages(const std::shared_ptr<HostChannel>& host,
                                                     const Request& request,
                                                     const CallOptions& options) {
  const bool sends = request.operation == Operation::send;
  const auto ticket = std::make_shared<Ticket>();
  const Tensor bytes = tensor_of(ticket);
  Request passing{
      .operation = request.operation, .peer = request.peer, .tag = HostChannel::private_tag};
  (sends ? passing.in : passing.out) = {&bytes, 1};
  auto link = std::make_shared<DeviceLink>(request.device());
  if (sends) host->health.or_fail([&] { ticket->issue(request.device()); });

  const auto open = [host, link, ticket, sends, timeout = options.timeout,
                     kept = std::make_shared<KeptRequest>(request, KeptRequest::Keep::shapes)] {
    host->health.or_fail(
        [&] { link->engine = open_engine(*host, **kept, *ticket, sends ? 0 : 1, 2, timeout); });
  };
  link->opened = submit(
      link->watchdog, {.after = {host->start(passing, {.timeout = options.timeout})}, .run = open});
  return link;
}

Tensor DeviceLink::scratch_of(std::size_t bytes) {
  if (bytes == 0) return {};
  if (scratch_.empty() || scratch_.back().bytes() < bytes) {
    scratch_.push_back(
        empty(DType::u8, {static_cast<std::int64_t>(std::bit_ceil(bytes))}, device_));
  }
  return scratch_.back();
}

}  // namespace headrace
