// Ranks of one machine that die, stop, come late or give up.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <numeric>
#include <thread>

#include "simd/kernels.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

using namespace std::chrono_literals;

Tensor some(std::size_t count = 4) { return vector_of(std::vector<float>(count), {}); }

// The victim is a process of its own, which signals itself once all have met.
void with_victim(int size, int victim, int signal, const GroupOptions& options,
                 const RankBody& survive) {
  const auto rendezvous = folder_rendezvous();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(120);
    const Group group(rendezvous, victim, size);
    group.barrier();
    _exit(raise(signal));
  }
  {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size; ++rank) {
      if (rank == victim) continue;
      threads.emplace_back([&, rank] {
        const Group group(rendezvous, rank, size, options);
        group.barrier();
        survive(group);
      });
    }
  }
  EXPECT_EQ(kill(child, SIGKILL), 0);
  EXPECT_EQ(waitpid(child, nullptr, 0), child);
}

TEST(Failure, AKilledRankIsNamedOnEveryOtherLongBeforeTheTimeout) {
  for (const auto& [size, victim] : {std::pair{2, 0}, {3, 1}, {5, 4}, {8, 3}}) {
    with_victim(size, victim, SIGKILL, {}, [dead = victim](const Group& group) {
      const std::string words = "rank " + std::to_string(dead) + " died";
      EXPECT_TRUE(
          throws(Kind::ranks, words, [&] { group.all_reduce(some(), {}, {.blocking = true}); }));
      EXPECT_TRUE(throws(Kind::ranks, words, [&] { group.barrier(); }));
    });
  }
}

TEST(Failure, AKilledRankEndsAReceiveAndASend) {
  with_victim(2, 1, SIGKILL, {}, [](const Group& group) {
    EXPECT_TRUE(
        throws(Kind::ranks, "rank 1 died", [&] { group.receive(some(), any_rank).wait(); }));
  });
  with_victim(2, 1, SIGKILL, {}, [](const Group& group) {
    EXPECT_TRUE(throws(Kind::ranks, "rank 1 died", [&] { group.send(some(1 << 20), 1).wait(); }));
  });
}

TEST(Failure, AStoppedRankIsNamedAtTheCallsTimeout) {
  with_victim(3, 1, SIGSTOP, {}, [](const Group& group) {
    try {
      group.all_reduce(some(), {}, {.timeout = group.rank() == 0 ? 1s : 100s}).wait();
      ADD_FAILURE();
    } catch (const RankError& error) {
      EXPECT_EQ(error.ranks().front(), 1) << error.what();
      EXPECT_NE(std::string(error.what()).find("timeout of 1 s"), std::string::npos);
    }
  });
}

TEST(Failure, ALateRankHearsThatItWasLate) {
  std::promise<void> given_up;
  on_ranks(2, [&](const Group& group) {
    if (group.rank() == 1) given_up.get_future().wait();
    EXPECT_TRUE(throws(Kind::ranks, "rank 1 did not come to barrier",
                       [&] { group.barrier({.timeout = 10ms}); }));
    if (group.rank() == 0) given_up.set_value();
  });
}

TEST(Failure, ARankThatLeftIsNamedByItsNumberInTheJob) {
  on_ranks(3, [](const Group& group) {
    const auto pair = group.subgroup(std::array{2, 1});
    if (group.rank() == 1) {
      EXPECT_TRUE(throws(Kind::ranks, "rank 2 left the group", [&] { pair->barrier(); }));
    }
  });
}

TEST(Failure, ARankThatNeverJoinsIsNamedWhateverTheStoreHolds) {
  const auto rendezvous = folder_rendezvous();
  const auto join = [&](int rank, std::chrono::nanoseconds timeout) {
    Group(rendezvous, rank, 2, {.timeout = timeout}).barrier();
  };
  EXPECT_TRUE(throws(Kind::ranks, "rank 0 did not join", [&] { join(1, 20ms); }));
  for (int again = 0; again < 2; ++again) {
    const std::jthread other(join, again, 100s);
    std::this_thread::sleep_for(20ms);
    join(1 - again, 100s);
  }
  EXPECT_TRUE(throws(Kind::ranks, "rank 1 did not join", [&] { join(0, 20ms); }));
  EXPECT_TRUE(throws(Kind::ranks, "rank 0 did not join", [&] { join(1, 20ms); }));
}

TEST(Failure, AnInterruptedRankGetsItsOwnExceptionAndTheOthersAnError) {
  static thread_local bool pressed = false;
  std::promise<void> interrupted;
  const auto body = [&](const Group& group) {
    pressed = group.rank() == 0;
    if (pressed) {
      EXPECT_THROW(group.barrier(), std::logic_error);
      interrupted.set_value();
    } else {
      interrupted.get_future().wait();
    }
    EXPECT_TRUE(throws(Kind::ranks, "rank 0 was interrupted in barrier", [&] { group.barrier(); }));
  };
  on_ranks(2, body, {.interrupt = [] {
             if (pressed) throw std::logic_error("Ctrl-C");
           }});
}

TEST(Failure, ACallThatIsLeftOutIsNotMistakenForTheNext) {
  on_ranks(2, [](const Group& group) {
    const Tensor tensor = some();
    if (group.rank() == 0) {
      const Task producer = submit(Stream(), {.writes = {tensor.range()},
                                              .run = [] { throw Error(Kind::device, "no data"); }});
      const Task left_out = group.all_reduce(tensor);
      EXPECT_TRUE(throws(Kind::device, "no data", [&] { left_out.wait(); }));
    }
    EXPECT_TRUE(throws(Kind::ranks, "rank 0 left out all_reduce",
                       [&] { group.all_reduce(some()).wait(); }));
  });
}

TEST(Failure, AMessageOfTheWrongSizeFailsBothEnds) {
  on_ranks(2, [](const Group& group) {
    EXPECT_TRUE(throws(
        Kind::ranks,
        "rank 0 sent 3 elements of F32 with tag 0, but rank 1 called receive from rank 0 of F32[4]",
        [&] {
          (group.rank() == 0 ? group.send(some(3), 1) : group.receive(some(4), 0)).wait();
          group.barrier();
        }));
  });
}

TEST(Failure, ClosingGivesUpOnWhatNobodyAnswers) {
  std::promise<void> closed;
  on_ranks(2, [&](const Group& group) {
    if (group.rank() == 1) return closed.get_future().wait();
    const Task unanswered = group.receive(some(), 1);
    while (group.awaited().empty()) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(group.awaited(), std::vector{1});
    group.close(1ms);
    EXPECT_TRUE(throws(Kind::ranks, "rank 1 did not come", [&] { unanswered.wait(); }));
    closed.set_value();
  });
}

TEST(Failure, AForkedChildCannotUseTheGroupOrDisturbIt) {
  if (under_tsan) GTEST_SKIP() << "it cannot fork with threads running";
  const auto rendezvous = folder_rendezvous();
  const std::jthread other([&] { Group(rendezvous, 1, 2).barrier(); });
  std::optional<Group> group(std::in_place, rendezvous, 0, 2);
  EXPECT_EQ(in_child([&] {
              EXPECT_TRUE(throws(Kind::invalid, "parent process", [&] { group->barrier(); }));
              group->close();
              group.reset();
            }),
            0);
  group->barrier();
}

TEST(Failure, AShortageOfSharedMemoryIsFoundAtTheStart) {
  EXPECT_EQ(in_child([] {
              const rlimit tiny{1 << 16, 1 << 16};
              ASSERT_NE(signal(SIGXFSZ, SIG_IGN), SIG_ERR);
              ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &tiny), 0);
              EXPECT_TRUE(throws(Kind::device, "cannot reserve shared memory",
                                 [] { Group(folder_rendezvous(), 0, 1).barrier(); }));
            }),
            0);
}

TEST(Segment, IsSmallAndPrivateAndHasNoName) {
  on_ranks(8, [](const Group& group) {
    int found = 0;
    group.barrier();
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code gone;
      if (std::filesystem::read_symlink(entry, gone) != "/memfd:headrace (deleted)") continue;
      ++found;
      EXPECT_LT(entry.file_size(), 24 << 20);
      EXPECT_EQ(entry.status().permissions(), static_cast<std::filesystem::perms>(0600));
    }
    EXPECT_GE(found, 8);
    group.barrier();
  });
}

TEST(Sums, HaveTheSameBitsOnEveryRankAndWhereverAnElementLies) {
  on_ranks(3, [](const Group& group) {
    const float own = std::array{1e8F, 3.3F, -1e8F}.at(static_cast<std::size_t>(group.rank()));
    const std::uint16_t bf16 = group.rank() == 0 ? 0x4380 : 0x3F80;  // 256, 1 and 1
    for (const std::size_t count : {1U, 1001U, 400'003U}) {
      const std::vector tensors{vector_of(std::vector(count, own), {}),
                                vector_of(std::vector(count, bf16), {}, DType::bf16)};
      group.all_reduce(tensors).wait();
      EXPECT_EQ(values_of<float>(tensors[0]), std::vector(count, (1e8F + 3.3F) - 1e8F));
      EXPECT_EQ(values_of<std::uint16_t>(tensors[1]), std::vector<std::uint16_t>(count, 0x4381));
    }
  });
}

TEST(Sums, AreRightOverManyRoundsAndPieces) {
  for (const int size : {1, 2, 3}) {
    on_ranks(size, [size](const Group& group) {
      const auto ramp = [](std::size_t count, int step) {
        std::vector<float> values(count);
        for (int i = 0; float& value : values) value = static_cast<float>(step * i++);
        return values;
      };
      const std::array<std::size_t, 4> counts{300'001, 7, 0, 270'003};
      for (const Reduction how : {Reduction::sum, Reduction::average}) {
        std::vector<Tensor> pieces(counts.size());
        std::ranges::transform(counts, pieces.begin(), [&](std::size_t count) {
          return vector_of(ramp(count, 2 * (group.rank() + 1)), {});
        });
        group.all_reduce(pieces, how).wait();
        const int step = (size + 1) * (how == Reduction::sum ? size : 1);
        for (std::size_t i = 0; i < counts.size(); ++i)
          EXPECT_TRUE(values_of<float>(pieces[i]) == ramp(counts.at(i), step)) << "piece " << i;
      }
    });
  }
}

TEST(Sums, RoundEveryHalfAlikeOnEveryInstructionSet) {
  std::vector<std::uint16_t> codes(1 << 16);
  std::iota(codes.begin(), codes.end(), 0);
  for (const std::uint16_t other : std::array<std::uint16_t, 3>{0x0001, 0x3C01, 0xFBFF}) {
    const std::vector others(codes.size(), other);
    const std::array sources{std::as_bytes(std::span(codes)).data(),
                             std::as_bytes(std::span(others)).data()};
    for (const Reduction how : {Reduction::sum, Reduction::average}) {
      std::optional<Bytes> first;
      for (const simd::Kernels* kernels : simd::supported()) {
        Bytes result(2 * codes.size());
        kernels->reduce({DType::f16, how, result.data(), sources.data(), 2, result.size(), 2});
        EXPECT_TRUE(same(result, first.value_or(result))) << kernels->name;
        first = result;
      }
    }
  }
}

TEST(Sums, AreTheSameOnEveryInstructionSet) {
  for (int type = 0; type <= static_cast<int>(DType::f8_e5m2fnuz); ++type) {
    const auto dtype = static_cast<DType>(type);
    std::array terms{noise(9008, 1), noise(9008, 2), noise(9008, 3)};
    // No NaN, whose payload is the processor's to choose.
    for (Bytes& term : terms)
      std::ranges::for_each(term, [](std::byte& each) { each &= std::byte{0xBF}; });
    const std::array<const std::byte*, 3> sources{terms[0].data(), terms[1].data(),
                                                  terms[2].data()};
    for (const Reduction how :
         {Reduction::sum, Reduction::product, Reduction::max, Reduction::average}) {
      std::optional<Bytes> first;
      for (const simd::Kernels* kernels : simd::supported()) {
        Bytes result(terms[0].size());
        kernels->reduce({dtype, how, result.data(), sources.data(), 3, result.size(), 3});
        EXPECT_TRUE(same(result, first.value_or(result))) << kernels->name << " " << name_of(dtype);
        first = result;
      }
    }
  }
}

}  // namespace
}  // namespace headrace::test
