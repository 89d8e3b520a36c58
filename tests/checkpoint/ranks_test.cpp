// Checkpoints of several ranks, which are threads here, on the device that HEADRACE_TEST_DEVICE
// names.
#include "support/ranks.h"

#include <unistd.h>
#include <cmath>

#include <cstdio>
#include <fstream>
#include <thread>

#include "base/errors.h"
#include "checkpoint/repository/step_reading.h"
#include "checkpoint/restore/verifier.h"
#include "simd/kernels.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

class Together : public WithDirectory {
 protected:
  using Body = std::function<void(Checkpointer&, int rank)>;

  void on(int ranks, const Body& body, const CheckpointerOptions& options = {}) const {
    on_ranks(ranks, [&](const Group& group) {
      Checkpointer checkpointer(root, options);
      checkpointer.join(peers_in(group));
      body(checkpointer, group.rank());
      checkpointer.close();
    });
  }

  [[nodiscard]] std::uintmax_t bytes_in(std::int64_t step,
                                        const std::string& infix = "-rank") const {
    std::uintmax_t total = 0;
    for (const auto& file : fs::directory_iterator(root / text("step-", step))) {
      total +=
          file.path().filename().string().find(infix) == std::string::npos ? 0 : file.file_size();
    }
    return total;
  }

  const Device device = test_device();
  const std::vector<Stream> streams =
      device.is_host() ? std::vector<Stream>() : std::vector{Stream(device)};
  const SaveOptions on_device =
      device.is_host() ? SaveOptions() : SaveOptions{.devices = {{streams.front(), 300'000}}};
};

TEST_F(Together, NanInOneRanksParameterKeepsTheLastStepWithoutAny) {
  const auto train = [&](Checkpointer& checkpointer, int rank) {
    for (int step = 1; step <= 4; ++step) {
      std::vector<float> values(100'000, static_cast<float>(rank));
      if (rank == 1 && step > 2) values.back() = std::nanf("");
      NamedTensor weight{.name = "w", .tensor = vector_of(values), .parameter = true};
      checkpointer.save(step, {{"model", {std::move(weight)}}}, on_device);
    }
  };
  on(2, train, {.keep = Keep{}, .warn = warn});
  EXPECT_EQ(steps(), (Steps{2, 4}));
  EXPECT_TRUE(warned_of("at step 3, model.w holds NaN"));
}

// The boxes of a grid with random cuts, dealt out at random, each to one or two ranks.
std::vector<NamedTensor> dealt(const Tensor& whole, int rank, int ranks, std::uint64_t seed) {
  Random random(seed);
  std::vector<NamedTensor> boxes{
      {"w", whole, false, Portion{whole.shape, Dims(whole.shape.size())}}};
  for (std::size_t axis = 0; axis < whole.shape.size(); ++axis) {
    const std::int64_t cut = random.between(0, whole.shape[axis]);
    for (std::size_t i = boxes.size(); i-- > 0;) {
      NamedTensor rest = boxes[i];
      boxes[i].tensor = rest.tensor.slice(axis, 0, cut);
      rest.tensor = rest.tensor.slice(axis, cut, whole.shape[axis]);
      rest.portion->origin[axis] = cut;
      boxes.push_back(std::move(rest));
    }
  }
  std::vector<NamedTensor> own{{"w", whole.slice(0, 0, 0), false, Portion{whole.shape, {}}}};
  for (NamedTensor& box : boxes) {
    const std::array holders{random.between(0, ranks - 1), random.between(0, ranks - 1)};
    box.portion->sole = holders[0] == holders[1];
    box.fenced = random.one_in(2);
    if (std::ranges::count(holders, rank) > 0) own.push_back(std::move(box));
  }
  return own;
}

TEST_F(Together, ALongWaitInTheBackgroundSaysThatARankIsStillWriting) {
  if (under_tsan || !device.is_host()) GTEST_SKIP() << "it starts threads after a fork";
  // The delay is read once in a process, so this takes a new one.
  const int status = in_child([&] {
    const ScopedEnv soon("HEADRACE_WAIT_NOTICE", "0.05");
    const fs::path log = base / "stderr";
    ASSERT_NE(std::freopen(log.c_str(), "w", stderr), nullptr);
    ASSERT_EQ(std::setvbuf(stderr, nullptr, _IONBF, 0), 0);
    alarm(60);
    on(2, [&](Checkpointer& checkpointer, int rank) {
      const Stream stream(mock_device());
      std::optional<Gate> gate;
      const State state{{"late", {{"t", noisy(DType::u8, {16}, 1, stream.device())}}}};
      if (rank == 1) gate.emplace(stream);
      const Task saved = checkpointer.save(1, state, {.devices = {{stream}}});
      const auto has_said = [&](const char* words) {
        return text(std::ifstream(log).rdbuf()).find(words) != std::string::npos;
      };
      while (
          !has_said("for rank 1 in the save of step 1, and goes on until the timeout of 600 s. "
                    "The save goes on in the background")) {
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
      }
      gate.reset();
      saved.wait();
    });
  });
  EXPECT_EQ(status, 0);
}

TEST_F(Together, AnyBoxesOnAnyRanksComeBackAsAnyOthers) {
  for (std::uint64_t seed = 1; seed <= 6; ++seed) {
    Random random(seed);
    const Dims shape{random.between(1, 40), random.between(1, 50), random.between(1, 60)};
    const auto savers = static_cast<int>(random.between(1, 4));
    const auto restorers = static_cast<int>(random.between(1, 3));
    const auto step = static_cast<std::int64_t>(seed);
    const CheckpointerOptions options{
        .memory_budget = seed % 2 == 0 ? std::optional(small_budget) : std::nullopt,
        .snapshot = seed % 3 == 0 ? SnapshotMode::fenced : SnapshotMode::automatic};
    on(
        savers,
        [&](Checkpointer& checkpointer, int rank) {
          const Tensor whole = noisy(DType::f32, shape, seed, device);
          const Task task =
              checkpointer.save(step, {{"model", dealt(whole, rank, savers, seed)}}, on_device);
          checkpointer.fence();
          for (const Stream& stream : streams) stream.synchronize();
          fill(whole, Bytes(whole.bytes()));
          task.wait();
        },
        options);

    on(restorers, [&](Checkpointer& checkpointer, int rank) {
      const Tensor whole = noisy(DType::f32, shape, unsaved, device);
      const Tensor expected = noisy(DType::f32, shape, unsaved);
      const auto saved = dealt(noisy(DType::f32, shape, seed), rank, restorers, 7 * seed);
      for (std::size_t i = 0; const NamedTensor& box : dealt(expected, rank, restorers, 7 * seed))
        assign(box.tensor, saved[i++].tensor);
      State state{{"model", dealt(whole, rank, restorers, 7 * seed)}};
      EXPECT_EQ(checkpointer.restore(state, {}, streams), step);
      EXPECT_TRUE(same(contents(whole), contents(expected))) << "seed " << seed;
    });
  }
}

TEST_F(Together, WhatIsEqualIsStoredOnceByAllAndWhatDiffersForEach) {
  constexpr std::int64_t each = 120'000;
  const auto state_of = [&](std::uint64_t seed, int rank) {
    State state{{"model"},
                {"own",
                 {{"odd", noisy(DType::u8, {3}, seed + (rank == 2), device)}},
                 text(seed + (rank == 1))}};
    for (std::uint64_t i = 0; i < 6; ++i)
      state[0].tensors.push_back({text(i), noisy(DType::u8, {each}, seed + i, device), i % 2 == 0});
    state[0].tensors.push_back({"tied", state[0].tensors[0].tensor, true});
    return state;
  };
  for (const std::size_t budget : {small_budget, std::size_t{1} << 30}) {
    on(3,
       [&](Checkpointer& checkpointer, int rank) {
         SaveOptions options = on_device;
         options.files = {{"config.json", "{}"}, {text("note", rank), "mine"}};
         options.metrics = {{"loss", rank}};
         checkpointer.save(1, state_of(1, rank), options).wait();
         State state = state_of(unsaved, 0);
         EXPECT_EQ(checkpointer.restore(state, {}, streams), 1);
         EXPECT_TRUE(same_state(state, state_of(1, rank)));
       },
       {.memory_budget = budget, .overwrite = true});
    for (int rank = 0; rank < 3; ++rank)
      EXPECT_EQ(bytes_in(1, text("model-rank", rank)), (2 * each) + 4096);
  }
  EXPECT_EQ(read_file(root / "step-1" / "note2"), "mine");
  EXPECT_EQ(Checkpoint(root / "step-1").metrics(), (Metrics{{"loss", 0}}));

  on(2, [&](Checkpointer& checkpointer, int) {
    State state = state_of(unsaved, 0);
    EXPECT_TRUE(throws(Kind::mismatch, "own differed between the 3 ranks",
                       [&] { checkpointer.restore(state, {}, streams); }));
    checkpointer.restore(state, {.per_rank = {{"own", PerRank::first}}}, streams);
    EXPECT_TRUE(same_state(state, state_of(1, 0)));
  });
}

TEST(Fingerprints, TellApartAllOrdersAndMasksOfSmallIntegers) {
  std::set<std::uint64_t> prints;
  const auto add = [&](const auto& values) {
    prints.insert(simd::kernels().fingerprint(values.data(), sizeof values, 0));
  };
  std::array<std::int64_t, 8> order{2, 3, 4, 5, 6, 7, 8, 9};
  do {
    add(order);
  } while (std::ranges::next_permutation(order).found);
  for (unsigned bits = 0; bits < 1 << 12; ++bits) {
    std::array<std::int64_t, 12> words{};
    std::array<bool, 48> flags{};
    for (std::size_t i = 0; i < words.size(); ++i)
      words.at(i) = flags.at(4 * i) = (bits >> i & 1) != 0;
    add(words);
    add(flags);
  }
  EXPECT_EQ(prints.size(), 40'320 + (2 << 12));
}

State halves(int rank, std::uint64_t seed, std::int64_t length = 200'000) {
  return {{"model",
           {{"w", noisy(DType::u8, {100'000}, seed + static_cast<std::uint64_t>(rank)), false,
             Portion{{length}, {rank * 100'000L}, true}}}}};
}

TEST_F(Together, RanksThatDisagreeCommitNothingAndMayGoOn) {
  on(2, [&](Checkpointer& checkpointer, int rank) {
    const auto saving = [&](std::int64_t step, const State& state,
                            const SaveOptions& options = {}) {
      return
          [&checkpointer, step, state, options] { checkpointer.save(step, state, options).wait(); };
    };
    EXPECT_TRUE(throws(Kind::ranks,
                       "rank 0 called save of step 1, but rank 1 called save of step 2",
                       saving(1 + rank, halves(rank, 1))));
    EXPECT_TRUE(throws(Kind::ranks, "U8[200000] on rank 0, but a sharded U8[200001] on rank 1",
                       saving(1, halves(rank, 1, 200'000 + rank))));
    EXPECT_TRUE(throws(rank == 0 ? Kind::invalid : Kind::ranks, "some are missing",
                       saving(1, halves(rank, 1, 300'000))));
    EXPECT_TRUE(throws(rank == 1 ? Kind::invalid : Kind::ranks, "not a plain file name",
                       saving(1, {}, {.files = {{rank == 1 ? ".." : "a", ""}}})));
    EXPECT_ANY_THROW(saving(1, {}, {.files = {{"a", text(rank)}}})());
    EXPECT_TRUE(throws(Kind::ranks, "distributed=False", [&] {
      rank == 0 ? saving(1, {})() : static_cast<void>(checkpointer.ready());
    }));
    EXPECT_EQ(checkpointer.steps(), Steps());
    saving(1, halves(rank, 1))();
    EXPECT_TRUE(checkpointer.ready());
  });
  EXPECT_EQ(steps(), Steps{1});
  EXPECT_EQ(names_under(root / ".headrace"), Names{"lock"});
  EXPECT_TRUE(throws(Kind::invalid, "only a part of it",
                     [&] { Checkpointer(root).save(2, halves(0, 1)); }));
}

TEST_F(Together, DamageThatOneRankFindsSendsAllBack) {
  on(2, [&](Checkpointer& checkpointer, int rank) {
    checkpointer.save(1, halves(rank, 10));
    checkpointer.save(2, halves(rank, 20));
  });
  const fs::path file = root / "step-2" / "model-rank1.safetensors";
  std::string content = read_file(file);
  content.back() ^= 1;
  write_file(file, content);

  State first_half = halves(0, unsaved);
  EXPECT_EQ(Checkpointer(root).restore(first_half), 2) << "it has no need of that file";
  std::atomic<int> told = 0;
  on(2,
     [&](Checkpointer& checkpointer, int rank) {
       State state = halves(rank, unsaved);
       EXPECT_EQ(checkpointer.restore(state), 1);
       EXPECT_TRUE(same_state(state, halves(rank, 10)));
     },
     {.warn = [&](const std::string& message) {
       told += message.find("model-rank1") != std::string::npos;
     }});
  EXPECT_EQ(told, 2);
}

TEST_F(Together, RanksInDifferentDirectoriesAreToldSo) {
  const auto apart = [&](const Body& body) {
    on_ranks(2, [&](const Group& group) {
      Checkpointer checkpointer(base / text(group.rank()));
      checkpointer.join(peers_in(group));
      body(checkpointer, group.rank());
    });
  };
  const auto restore = [](Checkpointer& checkpointer, int) {
    State state = sample(unsaved);
    EXPECT_TRUE(
        throws(Kind::ranks, "cannot see the same directory", [&] { checkpointer.restore(state); }));
  };
  apart([](Checkpointer& checkpointer, int rank) {
    EXPECT_TRUE(throws(rank == 1 ? Kind::storage : Kind::ranks, "cannot see the same directory",
                       [&] { checkpointer.save(1, sample(1)).wait(); }));
  });
  Checkpointer(base / "1").save(1, sample(1)).wait();
  apart(restore);
  Checkpointer(base / "0").save(2, sample(2)).wait();
  apart(restore);
}

// A matrix on a grid of ranks with so many columns, cut as `torch.chunk` does. Each rank also has a
// value and a long tree of its own.
State on_grid(const Tensor& whole, int rank, int ranks, int columns, std::uint64_t seed) {
  NamedTensor box{"w", whole, false, Portion{whole.shape, {}, true}};
  const std::array<std::pair<int, int>, 2> places{
      {{rank / columns, ranks / columns}, {rank % columns, columns}}};
  for (std::size_t axis = 0; const auto& [index, count] : places) {
    const std::int64_t size = whole.shape[axis];
    const std::int64_t each = (size + count - 1) / count;
    const std::int64_t begin = box.portion->origin.emplace_back(std::min(index * each, size));
    box.tensor = box.tensor.slice(axis++, begin, std::min(begin + each, size));
  }
  const std::uint64_t own = seed + static_cast<std::uint64_t>(rank);
  return {
      {"model", {std::move(box)}},
      {"own", {{"t", noisy(DType::i64, {2}, own)}}, text("[", own, std::string(3000, ' '), "]")}};
}

testing::AssertionResult same_views(State actual, State expected) {
  for (State* state : {&actual, &expected}) {
    Tensor& view = state->front().tensors.front().tensor;
    const Tensor dense = empty(view.dtype, view.shape);
    assign(dense, view);
    view = dense;
  }
  return same_state(actual, expected);
}

TEST_F(Together, EvenShardsAndValuesOfEachRankTakeOneRecordForAllRanks) {
  for (const std::int64_t rows : {11, 12}) {
    const auto matrix = [&](std::uint64_t seed) { return noisy(DType::f32, {rows, 9}, seed); };
    on(12,
       [&](Checkpointer& checkpointer, int rank) {
         const State saved = on_grid(matrix(1), rank, 12, 3, 100);
         checkpointer.save(rows, saved).wait();
         State state = on_grid(matrix(unsaved), rank, 12, 3, unsaved);
         EXPECT_EQ(checkpointer.restore(state), rows);
         EXPECT_TRUE(same_views(state, saved));
       },
       {.overwrite = true});
    const fs::path folder = root / text("step-", rows);
    const Manifest manifest = manifest_in(*open_step(folder));
    EXPECT_EQ(manifest.entries[0].tensors.at(0).pieces.size(), rows == 12 ? 1 : 2);
    EXPECT_EQ(manifest.entries[1].tensors.size(), 2);
    EXPECT_LT(fs::file_size(folder / manifest_name), 3000 + 2000) << "it has only rank 0's tree";

    on(4, [&](Checkpointer& checkpointer, int rank) {
      State state{on_grid(matrix(unsaved), rank, 4, 2, 0)[0]};
      EXPECT_EQ(checkpointer.restore(state), rows);
      EXPECT_TRUE(same_views(state, {on_grid(matrix(1), rank, 4, 2, 0)[0]}));
    });
  }
}

TEST_F(Together, DamageIsFoundInTheMetadataFileAndThroughIt) {
  const Tensor matrix = noisy(DType::f32, {4, 4}, 1);
  on(4, [&](Checkpointer& checkpointer, int rank) {
    checkpointer.save(1, on_grid(matrix, rank, 4, 2, 100));
  });
  const fs::path folder = root / "step-1";
  const auto with_flipped = [&](const std::string& name, std::size_t at, const std::string& entry) {
    const std::string whole = read_file(folder / name);
    std::string content = whole;
    content.at(at) ^= 1;
    write_file(folder / name, content);
    EXPECT_TRUE(throws(Kind::damaged, name, [&] {
      Checkpoint checkpoint(folder);
      const auto stored = checkpoint.entry(entry, 3)->tensors.at(0);
      checkpoint.read(
          std::vector<Checkpoint::Target>{{stored.id, empty(stored.dtype, stored.shape)}});
    }));
    CheckpointSource source(folder);
    const FileError error = verify_files(source, [](std::uint64_t) {}).back();
    EXPECT_EQ(error.file, name);
    write_file(folder / name, whole);
    return error.tensors;
  };
  using Lost = std::vector<std::pair<std::string, std::string>>;
  with_flipped("metadata.safetensors", 4096, "model");
  with_flipped("metadata.safetensors", fs::file_size(folder / "metadata.safetensors") - 5, "own");
  EXPECT_EQ(with_flipped("model-rank3.safetensors", 4096, "model"), (Lost{{"model", "w"}}));
  EXPECT_EQ(with_flipped("state-rank3-shared.safetensors", 4096, "own"), (Lost{{"own", "t"}}));
  Checkpointer(root).remove(1);
  EXPECT_FALSE(fs::exists(folder));
}

TEST_F(Together, AReplicaOfAShardThatDiffersIsStoredForItsRank) {
  const auto state_of = [](int rank, std::uint64_t seed) {
    const auto own = seed + static_cast<std::uint64_t>(rank == 4 ? 9 : rank % 3);
    return State{
        {"model", {{"w", noisy(DType::u8, {8}, own), false, Portion{{24}, {rank % 3 * 8L}}}}}};
  };
  on(6, [&](Checkpointer& checkpointer, int rank) {
    checkpointer.save(1, state_of(rank, 1)).wait();
    State state = state_of(rank, unsaved);
    checkpointer.restore(state);
    EXPECT_TRUE(same_state(state, state_of(rank, 1)));
  });
}

TEST_F(Together, ManyFilesAreReadAFewAtATime) {
  constexpr int ranks = 17;  // with four files each
  const auto state_of = [](int rank, std::uint64_t seed) {
    const auto own = seed + static_cast<std::uint64_t>(rank);
    const std::vector<NamedTensor> tensors{
        {"rows", noisy(DType::u8, {1}, own), false, Portion{{ranks}, {rank}, true}},
        {"own", noisy(DType::i64, {}, own)}};
    return State{{"model", tensors},
                 {"rest",
                  {{"rows", noisy(DType::u8, {1}, own), false, tensors[0].portion},
                   {"own", noisy(DType::i64, {}, own)}}}};
  };
  on(ranks, [&](Checkpointer& checkpointer, int rank) { checkpointer.save(1, state_of(rank, 1)); });
  ASSERT_GT(names_under(root / "step-1").size(), 65);

  Checkpoint checkpoint(root / "step-1");
  std::vector<Checkpoint::Target> targets;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const char* name : {"model", "rest"}) {
      const auto entry = checkpoint.entry(name, rank);
      for (const auto& stored : entry->tensors)
        targets.push_back({stored.id, empty(stored.dtype, stored.shape)});
    }
  }
  checkpoint.read(targets);
  EXPECT_TRUE(same(contents(targets.back().tensor), noise(8, ranks)));
  EXPECT_EQ(contents(targets.front().tensor).back(), noise(1, ranks).front());
}

}  // namespace
}  // namespace headrace::test
