#include "support/support.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <string>
#include <system_error>
#include <tuple>
#include <utility>

#include "headrace/op.h"

namespace headrace::test {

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
