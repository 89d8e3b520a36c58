// What the tests that run on every simulated runtime need to know of one.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace headrace::test {

// Calls are named as the simulator counts them, and as errors name them. One that the vendor lacks
// is left empty; the vendor's CMakeLists.txt leaves out the tests that cannot do without it.
struct Vendor {
  using Calls = std::vector<std::string>;

  Calls calls{};              // all that the back end makes
  Calls waiting_calls{};      // those that may wait for the whole device
  Calls reported_calls{};     // some whose failure must fail a reload, a concat or an offload
  Calls graph_calls{};        // some that a capture or a replay makes
  int failures_at_start = 0;  // at least so many calls come before there is a first stream

  // Whether this thread has the device and capture mode that it began with. May be null.
  bool (*thread_is_untouched)() = nullptr;

  int passing_error = 0;  // after which a device is still usable
  int out_of_memory = 0;
  std::string fault{};  // in the message after hr_sim_fault

  std::string allocate{};
  std::string deallocate{};
  std::string create_pool{};
  std::string allocate_on{};
  std::string pin{};
  std::string unpin{};
  std::string copy{};
  std::string launch{};
  std::string pci_address{};
  std::string stream_synchronize{};
  std::string stream_wait{};
  std::string event_record{};
  std::string event_synchronize{};
  std::string graph_launch{};

  Calls collective_calls{};  // all that a group makes before it closes
  int collective_error = 0;
  std::string collective_failure{};  // follows the call's name in the message for that error
  std::string network_failure{};     // in the message after hr_sim_break_network with that error
};

// Each tests/sim/NAME/vendor.cpp defines one.
class KnownVendor {
 public:
  KnownVendor(std::string_view backend, Vendor (*describe)()) noexcept;

 private:
  friend const Vendor& vendor();

  std::string_view backend_;
  Vendor (*describe_)();
  const KnownVendor* next_;
};

// The back end that HEADRACE_TEST_DEVICE names, and its vendor. Neither starts the runtime.
std::string backend_name();
const Vendor& vendor();

}  // namespace headrace::test
