// Reads that ranks make together. The ranks are threads, which read through a counting folder.
#include <atomic>
#include <cerrno>
#include <thread>

#include "base/errors.h"
#include "checkpoint/restore/shared_reader.h"
#include "support/checkpoints.h"
#include "support/ranks.h"

namespace headrace::test {
namespace {

struct Watch {
  std::atomic<std::size_t> data_bytes = 0;  // read from beyond the headers
  bool is_cached = false;
  int error = 0;  // of every read of data, if it is not 0
};

class WatchedFile final : public RandomAccessFile {
 public:
  WatchedFile(std::unique_ptr<RandomAccessFile> file, Watch& watch)
      : file_(std::move(file)), watch_(watch) {}

  [[nodiscard]] std::optional<std::uint64_t> size() const override { return file_->size(); }
  [[nodiscard]] bool is_cached(std::uint64_t, std::size_t) const noexcept override {
    return watch_.is_cached;
  }
  std::size_t read(void* data, std::size_t bytes, std::uint64_t offset) const override {
    if (offset > 0 && watch_.error != 0) fail_on("the watched file", "read", watch_.error);
    const std::size_t count = file_->read(data, bytes, offset);
    if (offset > 0) watch_.data_bytes += count;
    return count;
  }

 private:
  std::unique_ptr<RandomAccessFile> file_;
  Watch& watch_;
};

class WatchedFolder final : public Folder {
 public:
  WatchedFolder(const Path& path, Watch& watch)
      : folder_(storage_for(path).open_folder(path)), watch_(watch) {}

  [[nodiscard]] const Path& path() const noexcept override { return folder_->path(); }
  [[nodiscard]] bool is_in_place() const override { return folder_->is_in_place(); }
  [[nodiscard]] std::unique_ptr<RandomAccessFile> open(const std::string& name,
                                                       Io io) const override {
    auto file = folder_->open(name, io);
    if (!name.ends_with(".safetensors")) return file;
    return std::make_unique<WatchedFile>(std::move(file), watch_);
  }

 private:
  std::unique_ptr<Folder> folder_;
  Watch& watch_;
};

class SlowNetwork final : public Peers {
 public:
  explicit SlowNetwork(const Group& group) : peers_(peers_in(group)) {}

  [[nodiscard]] int rank() const noexcept override { return peers_->rank(); }
  [[nodiscard]] int size() const noexcept override { return peers_->size(); }
  [[nodiscard]] bool uses_network() const noexcept override { return true; }
  std::uint64_t any(std::uint64_t bits, Timeout timeout) override {
    return peers_->any(bits, timeout);
  }
  std::vector<std::string> gather(const std::string& message, Timeout timeout) override {
    return peers_->gather(message, timeout);
  }
  std::string scatter(const std::vector<std::string>& messages, Timeout timeout) override {
    return peers_->scatter(messages, timeout);
  }
  void send_receive(const Tensor& sent, int to, const Tensor& received, int from,
                    Timeout timeout) override {
    std::this_thread::sleep_for(std::chrono::milliseconds(800));
    peers_->send_receive(sent, to, received, from, timeout);
  }
  std::unique_ptr<Peers> another() override { return peers_->another(); }

 private:
  std::unique_ptr<Peers> peers_;
};

class SharedReads : public WithDirectory {
 protected:
  static constexpr std::int64_t rows = 2400;
  static constexpr std::int64_t columns = 1001;

  void SetUp() override { Checkpointer(root).save(1, {{"model", {{"w", saved}}}}).wait(); }

  // Runs `work` on each rank, and returns what each has thrown.
  std::vector<std::string> on(int ranks, const std::function<void(Checkpoint&, int)>& work) {
    std::vector<std::string> errors(static_cast<std::size_t>(ranks));
    on_ranks(ranks, [&](const Group& group) {
      const auto rank = static_cast<std::size_t>(group.rank());
      Coordinator coordinator(
          has_slow_network ? std::make_unique<SlowNetwork>(group) : peers_in(group),
          std::chrono::minutes(1));
      Checkpoint checkpoint(std::make_unique<CheckpointSource>(
          std::make_unique<WatchedFolder>(root / "step-1", watches.at(rank)),
          [&](const FileRecord&) { return reach.at(rank); }));
      EXPECT_EQ(checkpoint.entry("model")->tensors.at(0).id, 0);
      try {
        share_reads_during([&] { work(checkpoint, group.rank()); }, checkpoint.source(),
                           coordinator, "restore", budget);
      } catch (const Error& error) {
        errors[rank] = text(error.kind() == Kind::damaged ? "damage: " : "", error.what());
      }
      coordinator.check_all("the next call");
    });
    return errors;
  }

  void expect_part(Checkpoint& checkpoint, std::size_t axis, std::int64_t begin, std::int64_t end,
                   Device device = test_device()) const {
    const Tensor part = saved.slice(axis, begin, end);
    Portion portion{saved.shape, {0, 0}};
    portion.origin[axis] = begin;
    const Checkpoint::Target target{0, empty(part.dtype, part.shape, device), "w", portion};
    checkpoint.read({&target, 1});
    const Tensor expected = empty(part.dtype, part.shape);
    assign(expected, part);
    EXPECT_TRUE(same(contents(target.tensor), contents(expected)));
  }

  std::vector<std::string> read_all_on(int ranks) {
    return on(ranks, [&](Checkpoint& checkpoint, int) { expect_part(checkpoint, 0, 0, rows); });
  }

  std::size_t take_bytes_read() {
    std::size_t total = 0;
    for (Watch& watch : watches) total += watch.data_bytes.exchange(0);
    return total;
  }

  using Errors = std::vector<std::string>;
  const Tensor saved = noisy(DType::f32, {rows, columns}, 1);
  std::array<Watch, 4> watches;
  std::vector<Reach> reach = std::vector(4, Reach::shared);
  std::optional<std::size_t> budget;
  bool has_slow_network = false;
};

TEST_F(SharedReads, ReplicasReadEachByteOnceWithinAnyBudget) {
  for (const int ranks : {2, 3, 4}) {
    budget = ranks == 3 ? std::nullopt : std::optional(small_budget);
    EXPECT_EQ(read_all_on(ranks), Errors(static_cast<std::size_t>(ranks)));
    EXPECT_LT(watches[0].data_bytes, saved.bytes() * 2 / 3);
    EXPECT_EQ(take_bytes_read(), saved.bytes());
  }
}

TEST_F(SharedReads, ShardsThatShareChunksReadThemOnceOnAnyDevice) {
  for (const std::size_t axis : {0U, 1U}) {
    const auto work = [&](Checkpoint& checkpoint, int rank) {
      const std::int64_t size = saved.shape[axis];
      expect_part(checkpoint, axis, size * rank / 3, size * (rank + 1) / 3,
                  rank == 1 ? Device() : mock_device());
    };
    EXPECT_EQ(on(3, work), Errors(3));
    EXPECT_EQ(take_bytes_read(), saved.bytes());
  }
}

TEST_F(SharedReads, ARankReadsItsOwnPageCache) {
  watches[1].is_cached = true;
  EXPECT_EQ(read_all_on(3), Errors(3));
  EXPECT_EQ(watches[1].data_bytes, saved.bytes());
  EXPECT_EQ(take_bytes_read(), 2 * saved.bytes());
}

TEST_F(SharedReads, RanksOnASlowNetworkReadTheRestForThemselves) {
  has_slow_network = true;
  budget = small_budget;
  EXPECT_EQ(read_all_on(2), Errors(2));
  EXPECT_GT(take_bytes_read(), saved.bytes());
}

TEST_F(SharedReads, TheNearestRankServesReadsThatItDoesNotMakeItself) {
  reach = {Reach::none, Reach::local, Reach::shared};
  const auto work = [&](Checkpoint& checkpoint, int rank) {
    if (rank == 1) return;
    expect_part(checkpoint, 0, 0, 10);
    if (rank == 2) return;
    // A cast to a device takes reads of its own.
    const std::array<Checkpoint::Target, 2> targets{
        {{.tensor = empty(DType::f64, saved.shape, mock_device()), .cast = true},
         {.tensor = empty(DType::f64, saved.shape), .cast = true}}};
    checkpoint.read(targets);
    EXPECT_TRUE(same(contents(targets[0].tensor), contents(targets[1].tensor)));
    expect_part(checkpoint, 1, 500, columns);
  };
  EXPECT_EQ(on(3, work), Errors(3));
  EXPECT_EQ(watches[0].data_bytes + watches[2].data_bytes, 0);
}

TEST_F(SharedReads, AFileThatNoRankHasIsDamage) {
  reach = {Reach::none, Reach::none};
  for (const std::string& error : read_all_on(2))
    EXPECT_TRUE(error.starts_with("damage") && error.ends_with("disk of any rank")) << error;
}

TEST_F(SharedReads, DamageInAnyRoundIsDamageOnAllRanks) {
  budget = small_budget;
  const fs::path file = root / "step-1" / "model.safetensors";
  const std::string whole = read_file(file);
  for (const std::size_t offset : {std::size_t{5000}, whole.size() / 2, whole.size() - 1}) {
    std::string content = whole;
    content[offset] ^= 1;
    write_file(file, content);
    for (const std::string& error : read_all_on(3))
      EXPECT_TRUE(error.starts_with("damage") && error.ends_with("their checksum")) << error;
  }
}

TEST_F(SharedReads, AFailureOfOneRankIsNoDamageAndStopsAll) {
  watches[1].error = EACCES;
  for (const std::string& error : read_all_on(3)) {
    EXPECT_FALSE(error.starts_with("damage")) << error;
    EXPECT_NE(error.find("Permission denied"), std::string::npos) << error;
  }
  watches[1].error = 0;
  const auto work = [&](Checkpoint& checkpoint, int rank) {
    if (rank == 1) fail(Kind::invalid, "it gave up");
    expect_part(checkpoint, 0, 0, rows);
  };
  EXPECT_EQ(on(2, work), (Errors{"rank 1 failed: it gave up", "it gave up"}));
}

}  // namespace
}  // namespace headrace::test
