// Saves, and what happens to the process around them: failures, forks, signals and exit.
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "support/checkpoints.h"

namespace headrace::test {
namespace {

class Lifetime : public WithDirectory {
 protected:
  // A save that fails in the background, at its commit.
  Task save_in_vain(Checkpointer& checkpointer) const {
    write_file(root / "step-13", "in the way");
    return checkpointer.save(13, sample(13));
  }

  // A save that cannot end before `gate` opens.
  Task save_behind_a_gate(Checkpointer& checkpointer, std::int64_t step) {
    gate.emplace(stream);
    State state = sample(step);
    state.push_back({"late", {{"t", noisy(DType::u8, {16}, 1, stream.device())}}});
    return checkpointer.save(step, state, {.devices = {{stream}}});
  }

  [[noreturn]] static void leave() { std::exit(0); }  // NOLINT(concurrency-mt-unsafe): the point

  Stream stream{mock_device()};
  std::optional<Gate> gate;
};

class Forking : public Lifetime {
  void SetUp() override {
    if (under_tsan) GTEST_SKIP() << "TSan allows no thread after a fork";
  }
};

TEST_F(Lifetime, AnUnseenFailureIsThrownOnceByTheNextSaveWaitOrClose) {
  Checkpointer checkpointer(root, {.keep = Keep{}});
  const std::array<std::function<void()>, 3> calls{[&] { checkpointer.save(1, sample(1)); },
                                                   [&] { checkpointer.wait(); },
                                                   [&] { checkpointer.close(); }};
  for (const auto& call : calls) {
    checkpointer.save(2, sample(2));
    save_in_vain(checkpointer);
    checkpointer.fence();
    EXPECT_TRUE(throws(Kind::storage, "step-13", call));
    EXPECT_NO_THROW(checkpointer.wait());
    EXPECT_EQ(steps(), Steps{2});
  }
  EXPECT_NO_THROW(run({3}));
}

TEST_F(Lifetime, AFailureThatItsTaskThrewIsNotThrownAgain) {
  Checkpointer checkpointer(root);
  EXPECT_TRUE(throws(Kind::storage, "step-13", [&] { save_in_vain(checkpointer).wait(); }));
  EXPECT_NO_THROW(checkpointer.close());
}

TEST_F(Lifetime, ADirectoryThatCannotBeMadeIsNamed) {
  write_file(base / "runs", "a file");
  EXPECT_TRUE(throws(Kind::storage, (base / "runs").string(), [&] { run({1}); }));
}

TEST_F(Lifetime, ASaveInFlightIsNotVisibleAndTimedWaitsSaySo) {
  Checkpointer checkpointer(root);
  const Task task = save_behind_a_gate(checkpointer, 1);
  EXPECT_FALSE(checkpointer.wait_for(std::chrono::milliseconds(5)));
  EXPECT_FALSE(checkpointer.ready() || task.done());
  EXPECT_TRUE(steps().empty());
  gate.reset();
  EXPECT_TRUE(checkpointer.wait_for(std::chrono::hours(1)));
  EXPECT_TRUE(resumes_at(1));
}

TEST_F(Lifetime, ThreadsAndDescriptorsLevelOff) {
  const auto count = [](const char* what) {
    return names_under(fs::path("/proc/self") / what).size();
  };
  const std::size_t idle_descriptors = count("fd");
  Checkpointer checkpointer(root, {.keep = Keep{}});
  checkpointer.save(0, sample(0));
  checkpointer.wait();
  const std::size_t threads = count("task");
  for (std::int64_t step = 1; step < 20; ++step) checkpointer.save(step, sample(step));
  checkpointer.wait();
  EXPECT_LE(count("task"), threads);
  checkpointer.close();
  EXPECT_EQ(count("fd"), idle_descriptors);
}

TEST_F(Lifetime, SigtermSetsAFlagUntilTheCheckpointerCloses) {
  Checkpointer checkpointer(root);
  EXPECT_FALSE(checkpointer.stopping());
  ASSERT_EQ(raise(SIGTERM), 0);
  EXPECT_TRUE(checkpointer.stopping());
  checkpointer.close();
  EXPECT_TRUE(checkpointer.stopping());
  struct sigaction now{};
  ASSERT_EQ(sigaction(SIGTERM, nullptr, &now), 0);
  EXPECT_TRUE(now.sa_handler == SIG_DFL);
}

TEST_F(Forking, CloseDeliversAChosenSignalThatWasNeverReported) {
  const auto job = [&] {
    Checkpointer checkpointer(root, {.signals = {SIGUSR1}});
    EXPECT_EQ(raise(SIGUSR1), 0);
    checkpointer.save(1, sample(1));
    checkpointer.close();
  };
  EXPECT_EQ(in_child(job), -SIGUSR1);
  EXPECT_EQ(steps(), Steps{1});
}

TEST_F(Forking, SigtermWaitsForTheSaveInFlight) {
  const auto job = [&] {
    const Stream own{mock_device()};
    std::optional<Gate> closed(std::in_place, own);
    Checkpointer checkpointer(root);
    checkpointer.save(1, {{"late", {{"t", noisy(DType::u8, {16}, 1, own.device())}}}},
                      {.devices = {{own}}});
    EXPECT_EQ(raise(SIGTERM), 0);
    closed.reset();
    pause();
  };
  EXPECT_EQ(in_child(job), -SIGTERM);
  EXPECT_EQ(steps(), Steps{1});
}

TEST_F(Forking, ALaterHandlerThatCallsOursRunsOnce) {
  static struct sigaction ours;
  static std::atomic<int> calls;
  const auto job = [&] {
    Checkpointer checkpointer(root, {.signals = {SIGTERM}});
    struct sigaction theirs{};
    theirs.sa_flags = SA_SIGINFO;
    theirs.sa_sigaction = [](int number, siginfo_t* info, void* context) {
      ++calls;
      ours.sa_sigaction(number, info, context);
    };
    ASSERT_EQ(sigaction(SIGTERM, &theirs, &ours), 0);
    EXPECT_FALSE(checkpointer.stopping());
    EXPECT_EQ(raise(SIGTERM), 0);
    EXPECT_TRUE(checkpointer.stopping());
    EXPECT_EQ(calls, 1);
  };
  EXPECT_EQ(in_child(job), 0);
}

TEST_F(Forking, AChildStillDiesOfSigterm) {
  Checkpointer checkpointer(root);
  EXPECT_FALSE(checkpointer.stopping());
  EXPECT_EQ(in_child([] { EXPECT_EQ(raise(SIGTERM), 0); }), -SIGTERM);
  EXPECT_FALSE(checkpointer.stopping());
}

TEST_F(Forking, AChildDuringASaveDisturbsNothingAndMaySaveElsewhere) {
  run({0});
  auto checkpointer = std::make_unique<Checkpointer>(root);
  const Task task = save_behind_a_gate(*checkpointer, 1);
  const int status = in_child([&] {
    EXPECT_TRUE(throws(Kind::invalid, "parent process", [&] { checkpointer->save(2, {}); }));
    EXPECT_TRUE(throws(Kind::storage, "another writer", [&] { run({2}); }));
    for (const std::string& descriptor : names_under("/proc/self/fd")) {
      std::error_code closed;
      const fs::path target = fs::read_symlink("/proc/self/fd/" + descriptor, closed);
      EXPECT_FALSE(target.native().starts_with(root.native())) << target;
    }
    checkpointer->fence();
    checkpointer->close();
    checkpointer.reset();
    EXPECT_TRUE(resumes_at(0));
    Checkpointer(base / "child").save(5, sample(5));
    EXPECT_TRUE(finish_saves());
  });
  EXPECT_EQ(status, 0);
  gate.reset();
  task.wait();
  EXPECT_TRUE(resumes_at(1));
  EXPECT_EQ(Checkpointer(base / "child").steps(), Steps{5});
}

// Each of these runs its statement in a new process.
class Exit : public Lifetime {
 protected:
  Exit() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  // That process makes a fixture of its own, so it is told where to save.
  [[nodiscard]] fs::path shared_root() const {
    const char* told = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): nobody sets it now
    return told != nullptr ? told : root;
  }

  // Leaves a checkpointer open, as a script that ends does.
  Checkpointer& abandoned() const {
    fs::remove_all(base);
    static auto* const checkpointer = new Checkpointer(directory);
    return *checkpointer;
  }

  static constexpr const char* variable = "HEADRACE_TEST_DIRECTORY";
  const fs::path directory = shared_root();
  const ScopedEnv tell{variable, directory};
};

TEST_F(Exit, FinishesTheSaveInFlight) {
  const auto script = [this] {
    save_behind_a_gate(abandoned(), 1);
    // Handlers run in reverse, so the gate opens only once exit has begun.
    static std::optional<Gate>& held = gate;
    ASSERT_EQ(std::atexit([] { held.reset(); }), 0);
    leave();
  };
  EXPECT_EXIT(script(), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(resumes_at(1));
}

TEST_F(Exit, FailsAndSaysWhyIfNobodySawASaveFail) {
  write_file(directory / "step-13", "in the way");
  const auto script = [this] {
    abandoned().save(13, sample(13));
    leave();
  };
  EXPECT_EXIT(script(), testing::ExitedWithCode(1), "a save failed: .*step-13");
}

}  // namespace
}  // namespace headrace::test
