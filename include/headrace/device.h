// Devices, and the registry of the back ends that provide them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/backend.h"

namespace headrace {

// Identifies one device of one back end. It is cheap to copy.
class Device {
 public:
  // The default device is the host.
  Device() noexcept;
  // Parses a name such as "cpu", "cuda" or "cuda:1", and opens the back end. It throws if the
  // device does not exist.
  explicit Device(std::string_view name);
  Device(std::string_view backend, int index);

  // Returns the number of devices that a back end has on this machine, or 0 if its driver is
  // missing.
  static int count(std::string_view backend);

  [[nodiscard]] bool is_host() const noexcept;
  [[nodiscard]] std::int32_t index() const noexcept { return index_; }
  [[nodiscard]] const hr_backend& backend() const noexcept { return *backend_; }
  [[nodiscard]] std::string name() const;
  // Returns true if the host performs this device's copies. A framework's stream can then be
  // ordered after a copy only by making the caller wait.
  [[nodiscard]] bool copy_blocks() const noexcept {
    return backend_->copy_blocks != nullptr && backend_->copy_blocks(index_) != 0;
  }

  // Throws the back end's error message unless `status` is HR_OK.
  void check(hr_status status) const {
    if (status != HR_OK) raise(status);
  }

  friend bool operator==(const Device&, const Device&) = default;

 private:
  [[noreturn]] void raise(hr_status status) const;

  const hr_backend* backend_;
  std::int32_t index_ = 0;
};

// Registers a back end under its name. The table is copied, and its functions must stay loaded.
void register_backend(const hr_backend& backend);

// Opens a shared library, and registers what it exports. The libraries in HEADRACE_PLUGINS are
// opened automatically the first time that a back end's name is not found.
void load_plugin(const std::filesystem::path& path);

// Describes whether a back end can be used on this machine.
struct Availability {
  std::string backend;
  int devices = 0;
  std::string why_not{};  // This gives the reason if there are no devices.
};

// Opens every back end, and reports its devices.
std::vector<Availability> available_backends();

}  // namespace headrace
