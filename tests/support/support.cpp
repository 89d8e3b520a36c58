#include "support/support.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <tuple>
#include <utility>

#include "headrace/op.h"
#include "runtime/unobserved.h"

// Running out of memory is a status that the suites ask for, and not a finding.
extern "C" const char* __asan_default_options() { return "allocator_may_return_null=1"; }
extern "C" const char* __tsan_default_options() { return "allocator_may_return_null=1"; }

// An exception's references are counted inside the C++ library, where TSan cannot see the atomics.
extern "C" const char* __tsan_default_suppressions() {
  return "race:exception_ptr::_M_release\nrace:__cxa_end_catch\nrace:~runtime_error\n";
}

namespace headrace::test {
namespace {

// Tests inject faults, and do not wait for every task that fails. That must not fail their exit.
class DiscardFailures final : public testing::EmptyTestEventListener {
  void OnTestEnd(const testing::TestInfo& /*test*/) override { discard_unobserved_failures(); }
};

bool is_another_thread_awake() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    if (thread.path().filename() == std::to_string(gettid())) continue;
    std::string stat;  // The state follows the thread's name, which is in parentheses.
    std::getline(std::ifstream(thread.path() / "stat"), stat);
    if (stat.find(") S ") == std::string::npos) return true;
  }
  return false;
}

// A stream's thread may still be releasing the stream after its last task has ended. LeakSanitizer
// skips the stack of a thread that has the id of an earlier one, as happens in a long suite on a
// busy machine, and would then report that stream as a leak.
class AwaitIdleThreads final : public testing::EmptyTestEventListener {
  void OnTestProgramEnd(const testing::UnitTest& /*tests*/) override {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    while (is_another_thread_awake() && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
};

// NOLINTNEXTLINE(cert-err58-cpp,bugprone-throwing-static-initialization)
[[maybe_unused]] const bool has_listeners = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new DiscardFailures);
  testing::UnitTest::GetInstance()->listeners().Append(new AwaitIdleThreads);
  return true;
}();

}  // namespace
namespace {

const hr_backend& host() { return Device().backend(); }

class Pins {
 public:
  void add(const void* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    ends_[address(data)] = address(data) + bytes;
  }
  bool remove(const void* data) {
    const std::scoped_lock lock(mutex_);
    return ends_.erase(address(data)) == 1;
  }
  bool cover(const void* data, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto next = ends_.upper_bound(address(data));
    return next != ends_.begin() && address(data) + bytes <= std::prev(next)->second;
  }

 private:
  static std::uintptr_t address(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

  std::mutex mutex_;
  std::map<std::uintptr_t, std::uintptr_t> ends_;
};

// Never destroyed, since the runtime's threads may unpin while the process exits.
Pins& pins() {
  static auto* const all = new Pins;
  return *all;
}

std::atomic<std::int64_t> copies_before_fault = -1;
thread_local const char* refusal = nullptr;

hr_status refuse(const char* why) {
  refusal = why;
  return HR_FAILED;
}

hr_status mock_copy_boxes(int32_t device, hr_stream stream, hr_direction direction,
                          const hr_box* boxes, size_t count) {
  if (copies_before_fault-- == 0) return refuse("injected fault");
  for (const hr_box& box : std::span(boxes, count)) {
    const void* host_end = direction == HR_TO_HOST ? box.dst : box.src;
    if (direction != HR_WITHIN_DEVICE && !pins().cover(host_end, box.run)) {
      return refuse("the host end is pageable");
    }
  }
  return host().copy_boxes(device, stream, direction, boxes, count);
}

Device add_mock(const char* name, std::size_t table_bytes) {
  hr_backend table = host();
  table.size = table_bytes;
  table.name = name;
  table.last_error = [] {
    return refusal != nullptr ? std::exchange(refusal, nullptr) : host().last_error();
  };
  table.pin = [](int32_t, void* data, size_t bytes) {
    pins().add(data, bytes);
    return HR_OK;
  };
  table.unpin = [](int32_t, void* data) {
    return pins().remove(data) ? HR_OK : refuse("that was not pinned");
  };
  table.is_pinned = [](int32_t, const void* data, size_t bytes, int32_t* pinned) {
    *pinned = pins().cover(data, bytes) ? 1 : 0;
    return HR_OK;
  };
  table.copy = [](int32_t device, hr_stream stream, hr_direction direction, void* dst,
                  const void* src, size_t bytes) {
    const hr_box box{dst, src, bytes, 0, {}, {}, {}};
    return mock_copy_boxes(device, stream, direction, &box, 1);
  };
  table.copy_boxes = mock_copy_boxes;
  register_backend(table);
  return Device(name);
}

}  // namespace

Device mock_device() {
  static const Device device = add_mock("mock", offsetof(hr_backend, call));
  return device;
}

Device minimal_device() {
  static const Device device = add_mock("minimal", offsetof(hr_backend, event_query));
  return device;
}

void fail_a_mock_copy(int earlier) { copies_before_fault = earlier; }

// NOLINTBEGIN(concurrency-mt-unsafe): only the main thread changes the environment, between ops.
Device test_device() {
  mock_device();
  minimal_device();
  const char* name = std::getenv("HEADRACE_TEST_DEVICE");
  return name == nullptr ? Device() : Device(name);
}

ScopedEnv::ScopedEnv(std::string name, const std::string& value) : name_(std::move(name)) {
  if (const char* before = std::getenv(name_.c_str())) {
    before_ = std::make_unique<std::string>(before);
  }
  setenv(name_.c_str(), value.c_str(), 1);
}

ScopedEnv::~ScopedEnv() {
  if (before_) {
    setenv(name_.c_str(), before_->c_str(), 1);
  } else {
    unsetenv(name_.c_str());
  }
}
// NOLINTEND(concurrency-mt-unsafe)

Bytes noise(std::size_t bytes, std::uint64_t seed) {
  // A prime period, so that no shift by a chunk or a page goes unseen.
  constexpr std::size_t period = 65521;
  Bytes result(bytes);
  std::uint64_t state = (seed + 1) * 0x9E3779B97F4A7C15ULL;
  for (std::byte& each : std::span(result).first(std::min(bytes, period))) {
    state = (state * 6364136223846793005ULL) + 1442695040888963407ULL;
    each = static_cast<std::byte>(state >> 56);
  }
  for (std::size_t at = period; at < bytes; at += period) {
    std::memcpy(&result[at], result.data(), std::min(period, bytes - at));
  }
  return result;
}

testing::AssertionResult same(std::span<const std::byte> actual,
                              std::span<const std::byte> expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "byte " << std::ranges::mismatch(actual, expected).in1 - actual.begin() << " of "
         << actual.size() << " differs";
}

testing::AssertionResult throws(Kind kind, std::string_view words,
                                const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (error.kind() == kind && message.find(words) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure()
           << "threw kind " << static_cast<int>(error.kind()) << ": " << message;
  } catch (const std::exception& error) {
    return testing::AssertionFailure() << "threw something else: " << error.what();
  }
  return testing::AssertionFailure() << "threw nothing";
}

Gate::Gate(const Stream& stream) {
  const bool on_host = stream.device().is_host();
  task_ = submit(on_host ? stream : Stream(),
                 {.run = [opened = closed_->get_future().share()] { opened.wait(); }});
  if (!on_host) task_ = submit(stream, {.after = {task_}});
}

int in_child(const std::function<void()>& body) {
  std::ignore = std::fflush(nullptr);
  const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int reported = result.total_part_count();
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (child == 0) {
    alarm(120);  // a hang becomes a failure, and leaves no process behind
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "the child threw: " << error.what();
    }
    std::ignore = std::fflush(nullptr);
    _exit(result.total_part_count() == reported ? 0 : 1);
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child) {
    throw std::system_error(errno, std::generic_category(), "waitpid");
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

}  // namespace headrace::test
