#include "sim/nccl/communicator.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "sim/core/queues.h"
#include "sim/core/rules.h"
#include "sim/nccl/arithmetic.h"

namespace headrace::sim {

Communicator::Communicator(std::shared_ptr<World> of, int as, int on)
    : world(std::move(of)), rank(as), device(on) {
  // The real library refuses this, but a suite whose ranks are threads names only one device.
  if (world->add_device(device)) the<Queues>().share_among_ranks(device);
  begin({{World::membership}});
}

std::span<std::byte> Communicator::claim(const void* address, std::size_t count, nccl::Type type) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  const Region region = the<Memory>().describe(at);
  if (region.bytes == 0 || region.kind != Region::Kind::device || at % width_of(type) != 0) {
    refuse(Refusal::invalid_value, "NCCL is given what is not aligned memory of a device");
  }
  const std::size_t bytes = count * width_of(type);
  return {claims_.add(at, bytes), bytes};
}

void Communicator::begin(Launch launch) {
  if (pending_) refuse(Refusal::not_ready, "a communicator is used while it is in progress");
  for (const World::Connection& each : launch.connections) world->ask_for(each, rank);
  pending_ = std::move(launch);
  polled_ = false;
}

nccl::Result Communicator::poll() {
  if (!pending_ || failure_ != nccl::result::success) return failure_;
  const auto is_made = [this](World::Connection each) { return world->has(each); };
  if (!std::exchange(polled_, true) || !std::ranges::all_of(pending_->connections, is_made)) {
    return nccl::result::in_progress;
  }
  Launch launch = std::move(*pending_);
  pending_.reset();
  if (launch.kernel) {
    const bool captured =
        the<Queues>().capture_state(device, launch.stream).status == CaptureState::active;
    auto run = [kernel = std::move(launch.kernel), token = captured ? token_ : nullptr] {
      kernel();
    };
    the<Queues>().post(device, launch.stream,
                       {Work::Kind::collective, claims_.take(), std::move(run)});
  }
  return nccl::result::success;
}

}  // namespace headrace::sim
