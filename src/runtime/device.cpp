#include "headrace/device.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstring>
#include <memory>

#include "base/errors.h"
#include "runtime/builtin_backends.h"
#include "runtime/plugins.h"

namespace headrace {
namespace {

// Registered back ends form a list that only grows, so it needs no lock and survives a fork.
struct Registered {
  hr_backend table{};
  std::string name;
  const Registered* next = nullptr;
};
std::atomic<const Registered*> registered = nullptr;

const hr_backend* find(std::string_view name) {
  for (const hr_backend* table : builtin_backends) {
    if (table->name == name) return table;
  }
  for (const Registered* node = registered; node != nullptr; node = node->next) {
    if (node->table.name == name) return &node->table;
  }
  return nullptr;
}

const hr_backend& require(std::string_view name) {
  if (const hr_backend* table = find(name)) return *table;
  const std::string refusals = refused_plugins();
  if (const hr_backend* table = find(name)) return *table;
  fail(Kind::invalid, "there is no back end named '", name, "'", refusals);
}

Availability availability_of(const hr_backend& table) {
  std::int32_t present = 0;
  if (table.device_count(&present) != HR_OK) return {table.name, 0, table.last_error()};
  return {table.name, present, present == 0 ? "there is no such device here" : ""};
}

void check_entries(hr_backend& table) {
#define HEADRACE_REQUIRE(entry) \
  if (table.entry == nullptr) fail(Kind::invalid, "its table lacks the required entry `" #entry "`")
  HEADRACE_REQUIRE(name);
  HEADRACE_REQUIRE(last_error);
  HEADRACE_REQUIRE(device_count);
  HEADRACE_REQUIRE(allocate);
  HEADRACE_REQUIRE(deallocate);
  HEADRACE_REQUIRE(pin);
  HEADRACE_REQUIRE(unpin);
  HEADRACE_REQUIRE(is_pinned);
  HEADRACE_REQUIRE(stream_create);
  HEADRACE_REQUIRE(stream_destroy);
  HEADRACE_REQUIRE(stream_synchronize);
  HEADRACE_REQUIRE(stream_wait);
  HEADRACE_REQUIRE(event_create);
  HEADRACE_REQUIRE(event_destroy);
  HEADRACE_REQUIRE(event_record);
  HEADRACE_REQUIRE(event_synchronize);
  HEADRACE_REQUIRE(copy);
#undef HEADRACE_REQUIRE

  // Some optional entries work only as a group, and the runtime tests only one entry of each group.
  // That entry is cleared if the group is incomplete.
  const auto all_set = [](auto... entries) { return ((entries != nullptr) && ...); };
  if (table.deallocate_on == nullptr) table.allocate_on = nullptr;
  if (!all_set(table.capture_begin, table.capture_retain, table.capture_end, table.graph_launch,
               table.graph_destroy)) {
    table.is_capturing = nullptr;
  }
}

int index_in(std::string_view name) {
  const auto colon = name.find(':');
  if (colon == std::string_view::npos) return 0;
  int index = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + colon + 1, end, index);
  if (error != std::errc() || stop != end)
    fail(Kind::invalid, "'", name, "' is not a device; use a name such as cpu or cuda:1");
  return index;
}

}  // namespace

Device::Device() noexcept : backend_(&host_backend) {}

Device::Device(std::string_view name) : Device(name.substr(0, name.find(':')), index_in(name)) {}

Device::Device(std::string_view backend, int index) : backend_(&require(backend)), index_(index) {
  std::int32_t present = 0;
  check(backend_->device_count(&present));
  if (index < 0 || index >= present) {
    fail(Kind::invalid, "there is no ", backend, ":", index, "; this machine has ", present);
  }
}

int Device::count(std::string_view backend) {
  const hr_backend& table = require(backend);
  std::int32_t present = 0;
  const hr_status status = table.device_count(&present);
  if (status == HR_UNAVAILABLE) return 0;
  if (status != HR_OK) fail(Kind::device, backend, ": ", table.last_error());
  return present;
}

bool Device::is_host() const noexcept { return backend_ == &host_backend; }

std::string Device::name() const {
  return is_host() ? backend_->name : text(backend_->name, ":", index_);
}

void Device::raise(hr_status status) const {
  fail(status == HR_OUT_OF_MEMORY ? Kind::memory : Kind::device, name(), ": ",
       backend_->last_error());
}

std::vector<Availability> available_backends() {
  const std::string refusals = refused_plugins();
  std::vector<Availability> all;
  for (const hr_backend* table : builtin_backends) all.push_back(availability_of(*table));
  for (const Registered* node = registered; node != nullptr; node = node->next) {
    all.push_back(availability_of(node->table));
  }
  if (!refusals.empty()) all.push_back({"HEADRACE_PLUGINS", 0, refusals.substr(2)});
  return all;
}

void register_backend(const hr_backend& backend) {
  check_table(backend, {"table", "hr_backend", "backend.h", HR_BACKEND_ABI,
                        offsetof(hr_backend, event_query)});
  auto node = std::make_unique<Registered>();
  hr_backend& table = node->table;
  std::memcpy(&table, &backend, std::min(backend.size, sizeof table));
  check_entries(table);
  if (*table.name == '\0' || std::strchr(table.name, ':') != nullptr) {
    fail(Kind::invalid, "a back end cannot be named '", table.name,
         "'; use a non-empty name with no colon");
  }
  if (find(table.name) != nullptr) {
    fail(Kind::invalid, "there is already a back end named '", table.name, "'");
  }
  node->name = table.name;
  table.name = node->name.c_str();
  Registered* added = node.release();
  added->next = registered;
  while (!registered.compare_exchange_weak(added->next, added)) {
  }
}

}  // namespace headrace
