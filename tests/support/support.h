// What the C++ suites share.
#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/device.h"
#include "headrace/error.h"
#include "headrace/stream.h"
#include "headrace/task.h"

namespace headrace::test {

using Bytes = std::vector<std::byte>;
using Kind = Error::Kind;

#if defined(__SANITIZE_THREAD__)
inline constexpr bool under_tsan = true;
#elif defined(__has_feature)
inline constexpr bool under_tsan = __has_feature(thread_sanitizer);
#else
inline constexpr bool under_tsan = false;
#endif

#ifdef HEADRACE_SANITIZED
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

// The device that HEADRACE_TEST_DEVICE names; by default the host.
Device test_device();

// Devices made of host threads and memory, which refuse a copy whose host end is not pinned. The
// first has every entry that a GPU has; the second has the required ones alone.
Device mock_device();
Device minimal_device();
// Makes the copy call after `earlier` more, on either of them, fail with "injected fault".
void fail_a_mock_copy(int earlier = 0);

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  // Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  std::size_t below(std::size_t limit) { return engine_() % limit; }
  bool one_in(std::size_t chances) { return below(chances) == 0; }
  std::mt19937_64& engine() { return engine_; }

 private:
  std::mt19937_64 engine_;
};

// Bytes that differ from place to place and from seed to seed.
Bytes noise(std::size_t bytes, std::uint64_t seed);

// Names the first difference, and does not print megabytes.
testing::AssertionResult same(std::span<const std::byte> actual,
                              std::span<const std::byte> expected);

// Whether `call` throws an Error of this kind with `words` in its message.
testing::AssertionResult throws(Kind kind, std::string_view words,
                                const std::function<void()>& call);

// Holds a stream until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(const Stream& stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  void open() { closed_.reset(); }
  // Ends when the stream has passed the gate.
  [[nodiscard]] const Task& task() const { return task_; }

 private:
  std::unique_ptr<std::promise<void>> closed_ = std::make_unique<std::promise<void>>();
  Task task_;
};

// Whether `task` is still going after a while. A slow machine can only make this say yes.
inline bool is_held(const Task& task) { return !task.settle_for(std::chrono::milliseconds(10)); }

// Sets an environment variable while it lives.
class ScopedEnv {
 public:
  ScopedEnv(std::string name, const std::string& value);
  ScopedEnv(const ScopedEnv&) = delete;
  ScopedEnv& operator=(const ScopedEnv&) = delete;
  ~ScopedEnv();

 private:
  std::string name_;
  std::unique_ptr<std::string> before_;
};

// Runs `body` in a forked child, and gives its exit status, or minus the signal that ended it. The
// status is 1 if an expectation failed or `body` threw.
int in_child(const std::function<void()>& body);

}  // namespace headrace::test
