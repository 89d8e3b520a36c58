// What is saved comes back bit for bit, and what could not is refused.
#include <cmath>
#include <limits>

#include "support/checkpoints.h"

namespace headrace::test {
namespace {

using RoundTrip = WithDirectory;

TEST_F(RoundTrip, AFirstRunRestoresNothingAndTouchesNothing) {
  State state = sample(1);
  Checkpointer checkpointer(root);
  EXPECT_FALSE(checkpointer.restore(state).has_value());
  EXPECT_TRUE(throws(Kind::invalid, "no checkpoint of step 3",
                     [&] { checkpointer.restore(state, {.step = 3}); }));
  checkpointer.close();
  EXPECT_TRUE(same_state(state, sample(1)));
  EXPECT_TRUE(fs::is_empty(base));
}

TEST_F(RoundTrip, TensorsTreesMetricsAndFilesComeBack) {
  const double infinity = std::numeric_limits<double>::infinity();
  const std::string binary("a\0b", 3);
  Checkpointer checkpointer(root);
  checkpointer
      .save(7, sample(7),
            {.metrics = {{"loss", 0.1}, {"low\n", -infinity}, {"odd", std::nan("")}},
             .files = {{"config.json", binary}, {"empty", ""}}})
      .wait();
  EXPECT_TRUE(resumes_at(7));
  EXPECT_EQ(names_under(checkpointer.path(7)),
            (Names{"config.json", "empty", "manifest.json", "model.safetensors",
                   "model.safetensors.index.json", "optim.safetensors", "state.safetensors"}));
  EXPECT_EQ(read_file(checkpointer.path(7) / "config.json"), binary);
  const Metrics metrics = Checkpoint(checkpointer.path(7)).metrics();
  EXPECT_TRUE(metrics.at("loss") == 0.1 && metrics.at("low\n") == -infinity);
  EXPECT_TRUE(std::isnan(metrics.at("odd")));
}

TEST_F(RoundTrip, EveryDtypeInAnyLayoutOnAnyDeviceUnderAnyBudget) {
  constexpr std::size_t dtypes = static_cast<std::size_t>(DType::f4x2) + 1;
  const Stream stream(mock_device());
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    Random random(seed);
    const auto place = [&] {
      return seed % 3 != 0 && random.one_in(2) ? Place::device : Place::pageable;
    };
    std::vector<Modelled> saved;
    std::vector<Modelled> loaded;
    State from{{"model"}, {"optim"}, {"No File Of Its Own"}};
    State into = from;
    for (std::size_t i = 0; i < dtypes; ++i) {
      const auto dtype = static_cast<DType>(i);
      const Dims shape = i == seed ? Dims{90, 130} : random_shape(random);
      saved.emplace_back(random.one_in(2) ? Layout::dense(dtype, shape)
                                          : Layout::random(random, dtype, shape, true),
                         place(), i, mock_device());
      loaded.emplace_back(Layout::random(random, dtype, shape), place(), 100 + i, mock_device());
      assign(loaded.back().model(), saved.back().model());
      const std::size_t entry = random.below(from.size());
      from[entry].tensors.push_back({std::to_string(i), saved.back().view(), random.one_in(2)});
      into[entry].tensors.push_back({std::to_string(i), loaded.back().view()});
    }
    Checkpointer checkpointer(
        base / std::to_string(seed),
        {.memory_budget = seed % 2 == 0 ? std::optional(small_budget) : std::nullopt,
         .snapshot = seed % 4 < 2 ? SnapshotMode::automatic : SnapshotMode::fenced});
    checkpointer.save(0, from, {.devices = {{stream, random.below(20'000)}}}).wait();
    ASSERT_EQ(checkpointer.restore(into, {}, {stream}), 0);
    for (const Modelled& each : loaded) ASSERT_TRUE(each.matches()) << "seed " << seed;
  }
}

TEST_F(RoundTrip, AStateOfManyBlocksComesBackWithAndWithoutABudget) {
  const auto make = [](std::uint64_t seed) {
    return State{{"model",
                  {{"at call", noisy(DType::u8, {(17 << 20) + 1}, seed)},
                   {"by fence", noisy(DType::f32, {(9 << 18) + 4}, seed + 1), true}}}};
  };
  const State saved = make(1);
  for (const auto budget : {std::optional<std::size_t>(), std::optional<std::size_t>(3'000'000)}) {
    if (under_tsan && !budget) continue;  // slow, and the same threads run either way
    Checkpointer checkpointer(root, {.memory_budget = budget, .overwrite = true});
    checkpointer.save(1, saved);
    State loaded = make(5);
    checkpointer.restore(loaded);
    EXPECT_TRUE(same_state(loaded, saved));
  }
}

TEST_F(RoundTrip, ThousandsOfTensorsInManyEntriesUseFewFiles) {
  const auto make = [](std::uint64_t seed) {
    State state;
    for (int entry = 0; entry < 40; ++entry) {
      auto& tensors = state.emplace_back("e" + std::to_string(entry)).tensors;
      for (int i = 0; i < 50; ++i) {
        tensors.push_back({std::to_string(i), noisy(DType::i16, {i}, seed++)});
      }
    }
    return state;
  };
  Checkpointer checkpointer(root);
  checkpointer.save(0, make(0));
  State loaded = make(1);
  checkpointer.restore(loaded);
  EXPECT_TRUE(same_state(loaded, make(0)));
  EXPECT_LE(names_under(checkpointer.path(0)).size(), 18U);
}

TEST_F(RoundTrip, AnyNameComesBackAndNoneDecidesAPath) {
  const auto make = [](std::uint64_t seed) {
    const std::vector<std::string> names{"",    "../up",        "/a/b",   "state", "manifest", "a",
                                         "a.a", "__metadata__", "\"\\\n", "größe", {'\0'}};
    State state;
    for (const std::string& entry : names) {
      auto& tensors = state.emplace_back(entry).tensors;
      for (const std::string& name : names)
        tensors.push_back({name, noisy(DType::u8, {3}, seed++)});
    }
    return state;
  };
  Checkpointer checkpointer(root);
  checkpointer.save(0, make(0));
  State loaded = make(1);
  checkpointer.restore(loaded);
  EXPECT_TRUE(same_state(loaded, make(0)));
  EXPECT_EQ(names_under(root), (Names{".headrace", "step-0"}));
  EXPECT_EQ(names_under(root.parent_path()), Names{"job"});
}

TEST_F(RoundTrip, AStateWithNoBytesIsStillACheckpoint) {
  Checkpointer checkpointer(root);
  State state;
  checkpointer.save(0, state);
  EXPECT_EQ(checkpointer.restore(state), 0);
  state = {{"model", {{"none", empty(DType::f16, {4, 0})}}}, {"plain", {}, "[1,null]"}};
  checkpointer.save(1, state);
  state[1].tree.clear();
  EXPECT_EQ(checkpointer.restore(state), 1);
  EXPECT_EQ(state[1].tree, "[1,null]");
}

TEST_F(RoundTrip, TiedTensorsAreStoredOnceInTheModelAndFillEveryName) {
  const auto make = [](const Tensor& average, const Tensor& input, const Tensor& output) {
    return State{{"average", {{"w", average}}}, {"model", {{"in", input}, {"out", output}}}};
  };
  const auto fresh = [](std::uint64_t seed) { return noisy(DType::f32, {5000}, seed); };
  const Tensor tied = fresh(1);
  Checkpointer checkpointer(root);
  checkpointer.save(0, make(tied, tied, tied)).wait();
  EXPECT_EQ(names_under(checkpointer.path(0)), (Names{"manifest.json", "model.safetensors"}));
  EXPECT_EQ(fs::file_size(checkpointer.path(0) / "model.safetensors"), 4096 + tied.bytes());

  const Tensor shared = fresh(2);
  State loaded = make(fresh(3), shared, shared);
  checkpointer.restore(loaded);
  EXPECT_TRUE(same_state(loaded, make(tied, tied, tied)));

  checkpointer.save(1, make(tied, fresh(4), fresh(5)));
  EXPECT_TRUE(throws(Kind::mismatch, "model.out is tied to model.in",
                     [&] { checkpointer.restore(loaded); }));
}

TEST_F(RoundTrip, EveryMismatchIsListedBeforeAnythingIsWritten) {
  run({1});
  const auto make = [] {
    State state = sample(2);
    state[0].tensors[0].tensor = noisy(DType::i32, {100, 100}, 1);
    state[0].tensors[1].name = "renamed";
    state[2].tensors[0].tensor = noisy(DType::i64, {1}, 1);
    state.push_back({"extra"});
    return state;
  };
  State state = make();
  Checkpointer checkpointer(root, {.warn = warn});
  const auto faults = {"model.weight is I32[100, 100], but was saved as F32[100, 100]",
                       "model.renamed is not in the checkpoint", "model.bias is not in the state",
                       "is I64[1], but was saved as I64[]", "extra is not in the checkpoint"};
  for (const char* fault : faults) {
    EXPECT_TRUE(throws(Kind::mismatch, fault, [&] { checkpointer.restore(state); }));
  }
  EXPECT_TRUE(same_state(state, make()));

  EXPECT_EQ(checkpointer.restore(state, {.strict = false}), 1);
  State expected = make();
  expected[1] = sample(1)[1];
  EXPECT_TRUE(same_state(state, expected));
  for (const char* fault : faults) EXPECT_TRUE(warned_of(fault)) << fault;
}

TEST_F(RoundTrip, WhatCouldNotBeReadBackIsNeverCommitted) {
  run({1});
  Checkpointer checkpointer(root, {.keep = Keep{}});
  const auto refused = [&](std::string_view words, const State& state, SaveOptions options = {}) {
    return throws(Kind::invalid, words, [&] { checkpointer.save(2, state, options).wait(); });
  };
  const Tensor one = noisy(DType::u8, {1}, 1);
  constexpr std::int64_t vast = std::int64_t{1} << 40;
  for (const std::string& tree : {std::string("{"), std::string("1,2"), std::string("1e999"),
                                  std::string("1\0x", 3), std::string("\xEF\xBB\xBF{}")}) {
    EXPECT_TRUE(refused("the tree of 'a'", {{"a", {}, tree}})) << tree;
  }
  EXPECT_TRUE(refused("nested", {{"a", {}, std::string(300, '[') + std::string(300, ']')}}));
  EXPECT_TRUE(refused("'a' is twice in the state", {{"a"}, {"a"}}));
  EXPECT_TRUE(refused("'t' is twice in entry 'a'", {{"a", {{"t", one}, {"t", one}}}}));
  EXPECT_TRUE(refused("is not UTF-8", {{"a", {{"\xFF", one}}}}));
  EXPECT_TRUE(refused("'t' in entry 'a'", {{"a", {{"t", empty(DType::u8, Dims(65, 1))}}}}));
  EXPECT_TRUE(refused("'t' in entry 'a'",
                      {{"a", {{"t", {nullptr, DType::u8, {0, vast, vast}, {0, 0, 0}}}}}}));
  EXPECT_TRUE(
      refused("no stream of that device", {{"a", {{"t", empty(DType::u8, {1}, mock_device())}}}}));
  EXPECT_TRUE(refused("1 MiB", {}, {.metrics = {{std::string(1 << 20, 'm'), 0}}}));
  for (const char* name : {"../up", "..", "", "manifest.json", "model.safetensors"}) {
    EXPECT_TRUE(refused("in `files`", sample(2), {.files = {{name, "x"}}})) << name;
  }
  checkpointer.close();
  EXPECT_TRUE(resumes_at(1));
  EXPECT_EQ(names_under(root / ".headrace"), Names{"lock"});
}

}  // namespace
}  // namespace headrace::test
