#include "gpu/context.h"

#include <cctype>
#include <fstream>
#include <iostream>

#include "base/errors.h"

namespace headrace::gpu {
namespace {

// There are two arenas at first, so that one can be filled while the other is in use.
constexpr int first_arenas = 2;

}  // namespace

int Context::numa_node() {
  constexpr int room = 32;
  std::string address(room, '\0');
  get_pci_address(address.data(), room - 1);
  address.resize(address.find('\0'));
  for (char& each : address) each = static_cast<char>(std::tolower(each));
  int node = 0;
  return std::ifstream("/sys/bus/pci/devices/" + address + "/numa_node") >> node ? node : -1;
}

Launcher& Context::require_launcher() {
  if (launcher_) return *launcher_;
  throw Failure(HR_UNAVAILABLE, "the kernels could not be loaded: " + why_no_launcher_);
}

Handle Context::pool() {
  const std::scoped_lock lock(mutex_);
  if (pool_ != nullptr) return pool_;
  const std::optional<int> location = pool_location();
  if (!location) throw Failure(HR_UNAVAILABLE, "the device has no memory pools");
  const PoolProperties properties{.device = *location};
  // A new pool's release threshold is 0, so it keeps no freed memory. Creating it reserves
  // addresses, which a resource limit may forbid.
  Handle made = nullptr;
  if (const auto reason = tolerate([&] { calls().create_pool(&made, &properties); })) {
    throw Failure(HR_UNAVAILABLE, *reason);
  }
  return pool_ = made;
}

void Context::open() {
  const std::scoped_lock lock(mutex_);
  if (opened_) return;
  prepare();
  opened_ = true;
}

// A failure here is not fatal: copies work without kernels, and kernels work without scratch
// memory.
void Context::load_kernels() {
  const std::scoped_lock lock(loading_mutex_);
  if (loaded_) return;
  const auto built = tolerate([this] { launcher_.emplace(*this, platform_.kernels.image); });
  const auto compiled = tolerate([this] {
    if (launcher_) return;
    if (const void* image = compile_kernels()) launcher_.emplace(*this, image);
  });
  if (!launcher_) {
    why_no_launcher_ = built.value_or("") + (compiled ? ", and " + *compiled : "");
    std::cerr << text("headrace: the GPU kernels could not be loaded, so batches of copies and ",
                      "checkpoints will be slower: ", why_no_launcher_, ". ",
                      platform_.kernels.remedy, ".\n");
  }
  for (int i = 0; launcher_ && i < first_arenas; ++i) {
    tolerate([this] { launcher_->scratch().grow(); });
  }
  loaded_ = true;
}

void Context::mark_lost(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  if (!lost_) {
    fault_ = text("the device is lost: ", failure.what());
    lost_ = true;
  }
  throw Failure(HR_DEVICE_LOST, fault_);
}

Context::Current::Current(Context& context) : context_(context), before_(context.make_current()) {
  try {
    context.calls().exchange_capture_mode(&mode_);
  } catch (...) {
    if (before_) attempt([this] { context_.restore(*before_); });
    throw;
  }
}

Context::Current::~Current() {
  // There is something left to restore only if an exception skipped `leave`.
  if (mode_ != capture_mode_relaxed)
    attempt([this] { context_.calls().exchange_capture_mode(&mode_); });
  if (before_) attempt([this] { context_.restore(*before_); });
}

void Context::Current::leave() {
  if (mode_ != capture_mode_relaxed) context_.calls().exchange_capture_mode(&mode_);
  if (before_) context_.restore(*before_);
  before_.reset();
}

}  // namespace headrace::gpu
