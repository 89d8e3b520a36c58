// The entry point of every C++ suite, and its settings for the sanitizers.
#include <gtest/gtest.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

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

// Returns whether any other thread of this process is running, or ready to run.
bool is_another_thread_awake() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    if (thread.path().filename() == std::to_string(gettid())) continue;
    std::string stat;  // The state, S for sleeping, follows the name in parentheses.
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

}  // namespace
}  // namespace headrace::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  auto& listeners = testing::UnitTest::GetInstance()->listeners();
  listeners.Append(new headrace::test::DiscardFailures);
  listeners.Append(new headrace::test::AwaitIdleThreads);
  return RUN_ALL_TESTS();
}
