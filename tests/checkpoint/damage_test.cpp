// Reading what we did not write as it is: damaged files, and manifests made from docs/format.md.
#include <sys/stat.h>

#include <iomanip>
#include <numeric>
#include <sstream>

#include "simd/kernels.h"
#include "support/checkpoints.h"

namespace headrace::test {
namespace {

class Damage : public WithDirectory {
 protected:
  void SetUp() override {
    Checkpointer writer(root, {.memory_budget = small_budget});
    for (const std::int64_t step : {1, 2}) {
      writer.save(step, sample(step), {.files = {{"config.json", "{\"layers\": 2}"}}});
    }
  }

  // Asked for, step 2 is an error that names the file; otherwise step 1 is taken, with a warning.
  void expect_found(const fs::path& file) {
    State state = sample(unsaved);
    EXPECT_TRUE(throws(Kind::damaged, file.string(),
                       [&] { Checkpointer(root).restore(state, {.step = 2}); }));
    EXPECT_TRUE(resumes_at(1));
    EXPECT_TRUE(warned_of(file)) << warnings;
  }

  // Calls `spoil` on each file in turn, and puts the file back after it.
  void for_each_file(const std::function<void(const fs::path&, const std::string&)>& spoil) {
    for (const std::string& name : names_under(newest)) {
      SCOPED_TRACE(name);
      const std::string whole = read_file(newest / name);
      spoil(newest / name, whole);
      write_file(newest / name, whole);
    }
    EXPECT_TRUE(resumes_at(2));
  }

  void flip_last_byte(const fs::path& file) const {
    std::string content = read_file(root / file);
    content.back() ^= 1;
    write_file(root / file, content);
  }

  const fs::path newest = root / "step-2";
};

TEST_F(Damage, AFlippedBitAnywhereInAnyFileIsFound) {
  for_each_file([this](const fs::path& file, const std::string& whole) {
    const std::size_t size = whole.size();
    for (const std::size_t at : {std::size_t{0}, std::size_t{9}, std::size_t{30} % size,
                                 4095 % size, 4096 % size, size / 2, size - 1}) {
      SCOPED_TRACE(at);
      std::string content = whole;
      content[at] ^= 0x20;
      write_file(file, content);
      expect_found(file);
    }
  });
}

TEST_F(Damage, AnyFileCutOrGrownIsFound) {
  for_each_file([this](const fs::path& file, const std::string& whole) {
    for (const std::size_t size :
         {std::size_t{0}, whole.size() / 2, whole.size() - 1, whole.size() + 1}) {
      write_file(file, whole);
      fs::resize_file(file, size);
      expect_found(file);
    }
  });
}

TEST_F(Damage, AnyFileMissingOrNoLongerAFileIsFound) {
  for_each_file([this](const fs::path& file, const std::string&) {
    fs::remove(file);
    expect_found(file);
    fs::create_directory(file);
    expect_found(file);
    fs::remove(file);
    fs::create_symlink(file, file);
    expect_found(file);
    fs::remove(file);
    ASSERT_EQ(mkfifo(file.c_str(), 0600), 0);
    expect_found(file);
  });
}

TEST_F(Damage, AFileOrManifestOfAnotherStepIsFound) {
  for (const char* name : {"model.safetensors", "manifest.json"}) {
    write_file(newest / name, read_file(root / "step-1" / name));
    expect_found(newest / name);
  }
}

TEST_F(Damage, AnOversizedManifestIsRefusedUnread) {
  fs::resize_file(newest / "manifest.json", std::uintmax_t{3} << 30);
  expect_found(newest / "manifest.json");
}

TEST_F(Damage, WithNoneWholeTheErrorSaysWhetherTheStateWasOverwritten) {
  State state = sample(unsaved);
  const auto restore = [&] { Checkpointer(root).restore(state); };
  const auto overwritten = [&] { return throws(Kind::damaged, "partly overwritten", restore); };
  flip_last_byte("step-1/manifest.json");
  flip_last_byte("step-2/manifest.json");
  EXPECT_TRUE(throws(Kind::damaged, "step-1/manifest.json", restore));
  EXPECT_FALSE(overwritten());
  EXPECT_TRUE(same_state(state, sample(unsaved)));
  flip_last_byte("step-2/manifest.json");
  flip_last_byte("step-2/optim.safetensors");
  EXPECT_TRUE(throws(Kind::damaged, "step-2/optim.safetensors", restore));
  EXPECT_TRUE(overwritten());
}

TEST_F(Damage, EntriesThatAreLeftOutAreNotRead) {
  fs::remove(newest / "optim.safetensors");
  State model{sample(unsaved)[0]};
  EXPECT_EQ(Checkpointer(root).restore(model), 2);
  EXPECT_TRUE(same_state(model, {sample(2)[0]}));
}

TEST_F(Damage, ABrokenStepCanBeSavedAgain) {
  for (const char* name : {"step-2/model.safetensors", "step-2/manifest.json"}) {
    flip_last_byte(name);
    Checkpointer checkpointer(root, {.warn = warn});
    State state = sample(unsaved);
    EXPECT_EQ(checkpointer.restore(state), 1);
    checkpointer.save(2, sample(20));
    checkpointer.close();
    EXPECT_TRUE(resumes_at(2, 20));
    EXPECT_EQ(warnings, "");
  }
}

std::string checksum_of(std::string_view bytes) {
  std::ostringstream digits;
  digits << std::hex << std::setw(16) << std::setfill('0')
         << simd::kernels().checksum(bytes.data(), bytes.size());
  return digits.str();
}

// Step 2 of three ranks. "w" is a 3 x 4 matrix of the values 0 to 11, in three pieces over two
// files; rank 1 has a generator of its own.
class HandMade : public WithDirectory {
 protected:
  void SetUp() override {
    run({1});
    const std::string files =
        add_file("rank-0.safetensors", {0, 1, 4, 5, /* rng */ 70, 71}) + ",\n" +
        add_file("rank-1.safetensors", {8, 9, 10, 11, 2, 3, 6, 7, /* rng */ 80, 81, 82});
    whole = R"(","metrics":{"loss":2.5},"ranks":3,"sequence":9000000000000000,"step":2,"version":1},
"unknown":[{}],"files":[)" +
            files + R"(],
"entries":[
{"name":"model","trees":[],"tensors":[{"name":"w","dtype":"U8","shape":[3,4],"pieces":[
{"file":1,"offset":4,"origin":[0,2],"shape":[2,2]},
{"file":0,"offset":0,"origin":[0,0],"shape":[2,2]},
{"file":1,"offset":0,"origin":[2,0],"shape":[1,4]}]}]},
{"name":"rng","trees":[{"ranks":[1],"tree":"own"},{"tree":"usual"}],"tensors":[
{"name":"s","dtype":"I8","shape":[2],"pieces":[{"file":0,"offset":4}]},
{"name":"s","dtype":"I8","shape":[3],"ranks":[1],"pieces":[{"file":1,"offset":8}]}]}]}
)";
    seal(whole);
  }

  [[nodiscard]] std::string add_file(const std::string& name, const std::string& data) const {
    const std::string header = std::string("\2\0\0\0\0\0\0\0{}", 10);
    write_file(folder / name, header + data);
    return R"({"name":")" + name + R"(","header_bytes":10,"header_checksum":")" +
           checksum_of(header) + R"(","data_bytes":)" + std::to_string(data.size()) +
           R"(,"chunk_bytes":4096,"checksums":")" + checksum_of(data) + R"("})";
  }

  void seal(const std::string& rest) const {
    write_file(manifest, R"({"headrace":{"checksum":")" + checksum_of(rest) + rest);
  }

  // Changes the manifest, and gives it the right checksum again.
  void edit(const std::string& from, const std::string& to) const {
    std::string rest = whole;
    seal(rest.replace(rest.find(from), from.size(), to));
  }

  // Reads all that any rank saved, trusting the shapes as a loader with no template does.
  void read_everything() const {
    Checkpoint checkpoint(folder);
    for (const std::string& name : checkpoint.entry_names()) {
      for (int rank = 0; rank < std::min(checkpoint.ranks(), 3); ++rank) {
        const auto entry = checkpoint.entry(name, rank);
        for (const auto& stored : entry->tensors) read(checkpoint, stored);
      }
    }
  }

  static std::string read(Checkpoint& checkpoint, const Checkpoint::StoredTensor& stored) {
    const Tensor tensor = empty(stored.dtype, stored.shape);
    checkpoint.read(std::vector<Checkpoint::Target>{{stored.id, tensor}});
    return {static_cast<const char*>(tensor.data), tensor.bytes()};
  }

  const fs::path folder = root / "step-2";
  const fs::path manifest = folder / "manifest.json";
  std::string whole;
};

TEST_F(HandMade, ShardsAreJoinedIntoATensorOfAnyLayout) {
  Tensor expected = empty(DType::u8, {3, 4});
  std::iota(static_cast<char*>(expected.data), static_cast<char*>(expected.data) + 12, 0);
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    Random random(seed);
    Modelled target(Layout::random(random, DType::u8, {3, 4}), Place::device, seed,
                    seed % 2 == 0 ? Device() : mock_device());
    State state{{"model", {{"w", target.view()}}}};
    EXPECT_EQ(Checkpointer(root).restore(state), 2);
    assign(target.model(), expected);
    EXPECT_TRUE(target.matches());
  }
}

TEST_F(HandMade, EachRankFindsItsOwnValuesOrTheCommonOnes) {
  Checkpoint checkpoint(folder);
  EXPECT_FALSE(checkpoint.entry("model", 2)->per_rank);
  for (const int rank : {0, 1, 2}) {
    const auto entry = checkpoint.entry("rng", rank);
    ASSERT_TRUE(entry->per_rank && entry->tensors.size() == 1);
    EXPECT_EQ(entry->tree, rank == 1 ? R"("own")" : R"("usual")");
    EXPECT_EQ(read(checkpoint, entry->tensors[0]), rank == 1 ? "PQR" : "FG");
  }
  EXPECT_TRUE(throws(Kind::invalid, "no rank 3", [&] { checkpoint.entry("rng", 3); }));
  State state{{"rng", {{"s", empty(DType::i8, {2})}}}};
  EXPECT_TRUE(throws(Kind::mismatch, "rng differed", [&] { Checkpointer(root).restore(state); }));
}

TEST_F(HandMade, ANewerVersionIsRefusedAndNotSkipped) {
  edit(R"("version":1)", R"("version":3)");
  State state;
  for (const std::string& words : {manifest.string(), std::string("upgrade")}) {
    EXPECT_TRUE(throws(Kind::invalid, words, [&] { Checkpointer(root).restore(state); }));
  }
}

TEST_F(HandMade, AnUnknownFeatureThatIsRequiredIsRefusedByName) {
  edit(R"("unknown")", R"("requires":["compression"],"unknown")");
  State state;
  EXPECT_TRUE(throws(Kind::invalid, "'compression'", [&] { Checkpointer(root).restore(state); }));
}

TEST_F(HandMade, MembersThatALaterReleaseAddsAreIgnored) {
  for (const std::string member :
       {R"("step")", R"("header_bytes")", R"("trees")", R"("tree")", R"("dtype")", R"("offset")"}) {
    edit(member, R"("later":{"a":[1.5e-3,null,"\ud83d\ude00 é"]},)" + member);
    EXPECT_NO_THROW(read_everything()) << member;
  }
}

TEST_F(HandMade, EachBrokenRuleIsRefusedWithItsCauseDespiteARightChecksum) {
  struct Edit {
    std::string from, to, cause;
  };
  const std::string deep = std::string(100'000, '[') + std::string(100'000, ']');
  std::string many_axes = "[1";
  for (int axis = 0; axis < 64; ++axis) many_axes += ",1";
  const std::vector<Edit> edits{
      {"[3,4]", "[4611686018427387904,4]", "'w' has an impossible size"},
      {"[3,4]", "[3000000000,4]", "'w' is not covered"},
      {"[3,4]", "[3,18446744073709551615]", "is not a size"},
      {"[3,4]", "[3,-4]", "is not a size"},
      {"[3,4]", "[3,4.0]", "is not a size"},
      {"[3,4]", "[12]", "'w' has a piece that is empty, or outside"},
      {"[3,4]", many_axes + "]", "too many axes"},
      {"[3,4]", R"("3,4")", "type"},
      {R"("shape":[2],)", R"("shape":[1000000000000],)", "'s' has a piece outside its file"},
      {R"([2,0],"shape":[1,4])", R"([2,0],"shape":[1,3])", "'w' is not covered"},
      {R"([2,0],"shape":[1,4])", R"([1,0],"shape":[1,4])", "'w' is not covered"},
      {R"([2,0],"shape":[1,4])", R"([2,0],"shape":[0,4])", "empty, or outside"},
      {"[2,0]", "[9223372036854775807,0]", "empty, or outside"},
      {R"([{"file":0,"offset":4}])", "[]", "'s' is not covered"},
      {R"("offset":8)", R"("offset":18446744073709551615)", "outside its file"},
      {R"("offset":8)", R"("offset":7)", "overlaps another"},
      {R"("file":1,"offset":4)", R"("file":1,"offset":0)", "overlaps another"},
      {R"("file":0)", R"("file":2)", "outside its file"},
      {"U8", "U7", "'w' has an unknown dtype"},
      {"rank-0.safetensors", "../step-1/model.safetensors", "not a plain file name"},
      {"rank-0.safetensors", "..", "not a plain file name"},
      {"rank-0.safetensors", R"(rank-0.safetensors\u0000)", "not a plain file name"},
      {"rank-0.safetensors", "manifest.json", "not a plain file name"},
      {"rank-0.safetensors", "rank-1.safetensors", "listed twice"},
      {R"("data_bytes":6)", R"("data_bytes":18446744073709551615)", "do not agree"},
      {R"("header_bytes":10)", R"("header_bytes":200000000)", "do not agree"},
      {"4096,", "0,", "do not agree"},
      {"4096,", "1099511627776,", "do not agree"},
      {R"("checksums":")", R"("checksums":"f)", "hexadecimal"},
      {R"("name":"rng")", R"("name":"model")", "'model' is listed twice"},
      {R"("name":"rng")", R"("name":7)", "type"},
      {R"("ranks":[1],"pieces")", R"("pieces")", "'rng' repeats 's'"},
      {R"("ranks":[1])", R"("ranks":[3])", "no such rank"},
      {R"("ranks":[1])", R"("ranks":[[1,2,2]])", "no such rank"},
      {R"("ranks":[1])", R"("ranks":[[0,2,1],1])", "'rng' repeats"},
      {R"("ranks":[1])", R"("ranks":[[1,2]])", "2 numbers instead of 3"},
      {R"([1],"pieces")", R"([[1,2,1]],"file_step":1,"pieces")",
       "'s' has a piece outside its file"},
      {R"("shape":[2],)", R"("shape":[2],"file_step":1,)", "not one range of ranks"},
      {R"([0,0],"shape":[2,2])", R"([0,0],"shape":[2,2],"repeats":[[1,3,1]])", "empty, or outside"},
      {R"([0,0],"shape":[2,2])", R"([0,0],"shape":[2,2],"repeats":[[2,1,1]])", "empty, or outside"},
      {R"([0,0],"shape":[2,2])", R"([0,0],"shape":[2,2],"repeats":[[1,2,1]])",
       "'w' is not covered"},
      {R"([0,0],"shape":[2,2])", R"([0,0],"shape":[2,1],"repeats":[[1,2,2]])", "outside its file"},
      {R"([0,0],"shape":[2,2])", R"([0,0],"shape":[2,1],"repeats":[[1,2,0]])", "overlaps itself"},
      {R"([0,0],"shape":[2,2])", R"([0,0],"shape":[2,1],"repeats":[[1,2,1]])", "overlaps another"},
      {R"("checksums")", R"("checksums_at":0,"x")", "outside the metadata file"},
      {R"("checksums")", R"("numbers":[0,2],"checksums")", "not a valid series"},
      {R"("tree":"own")", R"("tree_at":[0,1])", "outside the metadata file"},
      {R"("unknown")", R"("metadata_file":2,"unknown")", "not among its files"},
      {R"("usual")", "\"\xff\"", "parse"},
      {R"("usual")", R"("\ud800")", "parse"},
      {R"("usual")", "[01]", "parse"},
      {R"("ranks":3)", R"("ranks":0)", "number of ranks is 0"},
      {R"("version":1)", R"("version":0)", "version"},
      {R"("entries")", R"("exits")", "entries"},
      {R"("usual")", deep, "nested"},
      {"2.5", deep, "nested"},
      {"2.5", "null", "type"},
      {"]}]}\n", "]}", "parse"},
  };
  read_everything();
  for (const auto& [from, to, cause] : edits) {
    SCOPED_TRACE(from + " -> " + to.substr(0, 60));
    edit(from, to);
    EXPECT_TRUE(throws(Kind::damaged, cause, [&] { read_everything(); }));
    State state{{"model"}};
    EXPECT_EQ(Checkpointer(root, {.warn = warn}).restore(state, {.strict = false}), 1);
    EXPECT_TRUE(warned_of(manifest));
    warnings.clear();
  }
}

TEST_F(HandMade, NoRandomEditGivesAnythingButValuesOrAnErrorThatNamesTheCheckpoint) {
  const std::string_view symbols = "0123456789[]{}\",:-e";
  Random random(1);
  for (int round = 0; round < 400; ++round) {
    std::string rest = whole;
    // Digits are where a manifest can stay well formed.
    const std::size_t at = rest.find_first_of(round % 2 == 0 ? "0123456789\n" : symbols.data(),
                                              random.below(rest.size() - 3));
    rest.replace(at, random.below(2), 1,
                 symbols[random.below(round % 2 == 0 ? 10 : symbols.size())]);
    seal(rest);
    try {
      read_everything();
    } catch (const Error& error) {
      ASSERT_NE(std::string(error.what()).find(folder), std::string::npos) << error.what();
    }
  }
}

TEST_F(HandMade, DeletingItNeverFollowsANameOutOfItsFolder) {
  edit("rank-0.safetensors", "../../step-1/model.safetensors");
  Checkpointer(root).remove(2);
  EXPECT_TRUE(resumes_at(1));
}

}  // namespace
}  // namespace headrace::test
