// A job that saves at every step is killed at a random moment, and started again, over and over.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "support/campaign.h"
#include "support/checkpoints.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

// What the ranks tell the test, in memory that outlives them.
struct SharedProgress {
  std::atomic<std::int64_t> acknowledged = -1;
  std::atomic<int> resumed = 0;  // ranks of this job
  std::atomic<bool> is_killing = false;
  std::atomic<int> restores = 0;
  std::atomic<int> faults = 0;
};

// Tensors that all ranks hold, that each has for itself, and that they share out.
State state_at(std::int64_t step, int rank, int ranks) {
  const auto seed = static_cast<std::uint64_t>((step + 1) * 100);
  const auto own = seed + static_cast<std::uint64_t>(rank);
  const Portion portion{{ranks * 64L, 1024}, {rank * 64L, 0}, true};
  return {{"model", {{"weight", noisy(DType::f32, {256, 1024}, seed + 50), true}}},
          {"optim", {{"moment", noisy(DType::f32, {64, 1024}, own + 20), true, portion}}},
          {"rng", {{"state", noisy(DType::u8, {5000}, own)}}, std::to_string(own)}};
}

void train(const fs::path& root, const std::shared_ptr<Rendezvous>& rendezvous, int rank, int ranks,
           SharedProgress& progress) {
  const auto complain = [&](const std::string& words) {
    std::cerr << "rank " + std::to_string(rank) + ": " + words + "\n";
    ++progress.faults;
  };
  try {
    Checkpointer checkpointer(root, {.keep = Keep{}, .memory_budget = 512 << 10, .warn = complain});
    if (ranks > 1) checkpointer.join(peers_in(Group(rendezvous, rank, ranks)));
    const std::int64_t owed = progress.acknowledged;
    State state = state_at(-1, rank, ranks);
    std::int64_t step = checkpointer.restore(state).value_or(-1);
    if (step < owed) complain("the acknowledged step " + std::to_string(owed) + " is lost");
    if (const auto exact = same_state(state, state_at(step, rank, ranks)); !exact) {
      complain(exact.message());
    }
    progress.restores += rank == 0 ? 1 : 0;
    ++progress.resumed;

    for (Task last;; last = checkpointer.save(step, state)) {
      const State next = state_at(step + 1, rank, ranks);
      checkpointer.fence();
      for (std::size_t i = 0; i < state.size(); ++i) {
        fill(state[i].tensors[0].tensor, contents(next[i].tensors[0].tensor));
        state[i].tree = next[i].tree;
      }
      last.wait();
      if (last.state() && step > progress.acknowledged) progress.acknowledged = step;
      ++step;
    }
  } catch (const Error& error) {
    if (error.kind() != Kind::ranks || !progress.is_killing) complain(error.what());
  }
}

class Kills : public WithDirectory, public testing::WithParamInterface<int> {};

TEST_P(Kills, EveryRestoreIsExactAndNoAcknowledgedSaveIsLost) {
  const int ranks = GetParam();
  void* shared = mmap(nullptr, sizeof(SharedProgress), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  SharedProgress& progress = *new (shared) SharedProgress;
  Random random(static_cast<std::uint64_t>(ranks));
  const auto pause = [&](std::int64_t most) {
    std::this_thread::sleep_for(std::chrono::microseconds(random.between(0, most)));
  };

  const int kills = amount(sanitized ? 4 : 15, 500);
  // One more job shows what the last kill has left.
  for (int job = 0; job <= kills && progress.faults == 0; ++job) {
    progress.resumed = 0;
    progress.is_killing = false;
    const auto rendezvous = folder_rendezvous();
    std::vector<pid_t> processes;
    for (int rank = 0; rank < ranks; ++rank) {
      ASSERT_GE(processes.emplace_back(fork()), 0);
      if (processes.back() != 0) continue;
      alarm(120);
      train(root, rendezvous, rank, ranks, progress);
      for (;;) ::pause();
    }
    // Most are killed while saving, and the rest while starting. The first has to have saved.
    const bool waits = job == 0 || job == kills || !random.one_in(5);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    while (waits && (progress.resumed < ranks || progress.acknowledged < 0) &&
           progress.faults == 0) {
      pause(200);
      if (std::chrono::steady_clock::now() > deadline) ++progress.faults;
    }
    pause(40'000);
    progress.is_killing = true;
    std::ranges::shuffle(processes, random.engine());
    const bool one_by_one = random.one_in(2);
    for (const pid_t process : processes) {
      ASSERT_EQ(kill(process, SIGKILL), 0);
      if (one_by_one) pause(10'000);
    }
    for (const pid_t process : processes) {
      int status = 0;
      ASSERT_EQ(waitpid(process, &status, 0), process);
      EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << status;
    }
  }
  EXPECT_EQ(progress.faults, 0);
  std::cout << kills << " kills, " << progress.restores << " restores, "
            << progress.acknowledged + 1 << " steps acknowledged\n";
  EXPECT_EQ(munmap(shared, sizeof(SharedProgress)), 0);
}

INSTANTIATE_TEST_SUITE_P(Ranks, Kills, testing::Values(1, 3), testing::PrintToStringParamName());

}  // namespace
}  // namespace headrace::test
