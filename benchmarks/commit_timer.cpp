// The metadata of a large job: rank 0's part in a commit, and one rank's part in a restore.
//
//   commit_timer RANKS TENSORS DIRECTORY
//
// Each tensor is sharded over all ranks, and has a counter that is equal on all. Each rank also has
// a generator of its own. The other ranks are only their messages, so the network is not timed.
//
// The first line of output has the seconds from the received messages to the committed step, the
// bytes received, and the size of the manifest. The next two have the seconds and the bytes that a
// rank spends before it reads its tensors, on as many ranks and on three quarters of them.
#include <chrono>
#include <fstream>
#include <iostream>
#include <set>
#include <span>
#include <string>

#include "checkpoint/coordinator/serialization.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/tiles.h"
#include "checkpoint/repository/repository.h"
#include "checkpoint/restore/checkpoint_source.h"
#include "checkpoint/save/dedup.h"
#include "checkpoint/save/write_result.h"

namespace headrace {
namespace {

constexpr std::int64_t rows = 16;
constexpr std::int64_t columns = 1024;
constexpr std::int64_t generator_bytes = 5056;
constexpr std::uint64_t shard_bytes = rows * columns * sizeof(float);
constexpr std::uint64_t chunk_bytes = 1 << 20;

class Stopwatch {
 public:
  template <typename Work>
  auto time(const Work& work) {
    const auto start = std::chrono::steady_clock::now();
    auto result = work();
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return result;
  }

  double seconds = 0;
};

class LargeJob {
 public:
  LargeJob(std::int64_t ranks, std::int64_t tensors) : ranks_(ranks) {
    SafetensorsHeader header;
    for (std::int64_t i = 0; i < tensors; ++i) {
      const std::string& name = names_.emplace_back(text("layers.", i, ".weight"));
      counters_.push_back(name + ".step");
      header.add(name, Tensor::over(nullptr, DType::f32, {rows, columns}));
      tree_ += text(i == 0 ? "" : ",", '"', name, R"(",{"tensor":")", name, R"(","sharded":true})");
    }
    tree_ = R"({"dict":[)" + tree_ + "]}";
    header_ = std::move(header).finish();
    header_checksum_ = record_of("", header_, header_.size(), chunk_bytes).header_checksum;
  }

  void commit(const Path& root) const {
    Repository repository(root, NameFormat(), {});
    repository.check_save(1, {});
    const Path folder = repository.begin(1);
    Stopwatch watch;
    std::size_t received = 0;
    const auto arrived = [&](std::vector<std::string> messages) {
      for (const std::string& message : messages) received += message.size();
      return messages;
    };

    std::vector<std::string> messages =
        arrived(from_each([this](auto rank) { return replicas(rank); }));
    messages = watch.time([&] { return assign_writers(std::move(messages)); });
    std::vector<Parts> parts;
    messages = arrived(from_each([&](std::size_t rank) {
      parts.push_back(report(rank, wire::decode<std::vector<WriteAssignment>>(messages[rank])));
      std::string digests = digests_of(parts.back());
      // Only this program's memory is saved by dropping what rank 0 has too.
      for (std::size_t i = 0; rank > 0 && i < parts.back().size(); ++i) {
        if (parts.back()[i] == parts.front()[i]) std::string().swap(parts.back()[i]);
      }
      return digests;
    }));
    DistinctParts reports;
    messages = watch.time([&] { return reports.choose(messages); });
    messages =
        arrived(from_each([&](auto rank) { return wanted_parts(parts[rank], messages[rank]); }));
    watch.time([&] {
      reports.receive(std::move(messages));
      Manifest manifest = merge(reports);
      manifest.summary.step = 1;
      return repository.commit(folder, std::move(manifest), {});
    });
    std::cout << watch.seconds << ' ' << received << ' '
              << file_size(repository.path_of(1) / manifest_name) << '\n';
  }

  // Does for rank 1 of so many all that a restore does before it reads the tensors' data.
  void restore(const Path& folder, std::int64_t ranks) const {
    const std::int64_t own_rows = ((ranks_ * rows) + ranks - 1) / ranks;
    for (std::size_t rank = 1; rank <= 2; ++rank) write_without_data(folder, shard_file(rank));
    Stopwatch watch;
    const std::uint64_t before = bytes_read();
    watch.time([&] {
      CheckpointSource source(folder);
      std::set<std::size_t> files;
      std::ignore = source.metadata().entry("generator", ranks == ranks_ ? 1 : 0, ranks != ranks_);
      const auto model = source.metadata().entry("model", ranks == ranks_ ? 1 : 0, ranks != ranks_);
      for (const auto& tensor : model.value_or(Checkpoint::StoredEntry()).tensors) {
        if (tensor.shape.empty()) continue;
        for (const StoredPiece& piece : source.metadata().tensor(tensor.id).pieces) {
          for_each_tile(piece, {own_rows, 0}, {own_rows, columns},
                        [&](const StoredPiece& tile) { files.insert(tile.file); });
        }
      }
      for (const std::size_t file : files) source.open(file)->check_size_and_header();
      return files.size();
    });
    std::cout << watch.seconds << ' ' << bytes_read() - before << '\n';
  }

 private:
  template <typename Message>
  [[nodiscard]] std::vector<std::string> from_each(const Message& message) const {
    std::vector<std::string> messages(static_cast<std::size_t>(ranks_));
    for (std::size_t rank = 0; rank < messages.size(); ++rank) messages[rank] = message(rank);
    return messages;
  }

  [[nodiscard]] std::string replicas(std::size_t rank) const {
    RankReplicas own{names_.size() * shard_bytes, {}};
    for (std::size_t i = 0; i < names_.size(); ++i) own.shared.push_back({i, 0, sizeof(float)});
    own.shared.push_back({names_.size(), rank, generator_bytes});
    return wire::encode(own);
  }

  [[nodiscard]] FileRecord file(std::string name, std::uint64_t bytes) const {
    FileRecord record{std::move(name), header_.size(), header_checksum_, bytes, chunk_bytes};
    record.checksums.resize(record.chunks());
    return record;
  }

  [[nodiscard]] FileRecord shard_file(std::size_t rank) const {
    return file(text("model-rank", rank, ".safetensors"), names_.size() * shard_bytes);
  }

  [[nodiscard]] Parts report(std::size_t rank, const std::vector<WriteAssignment>& assigned) const {
    WriteResult result;
    std::uint64_t bytes = 0;
    for (const WriteAssignment& each : assigned) {
      if (each.writes == 0) continue;
      result.values.push_back({each.value_id, 1, bytes});
      bytes += &each == &assigned.back() ? generator_bytes : sizeof(float);
    }
    result.files = {shard_file(rank), file(text("state-rank", rank, "-shared.safetensors"), bytes)};

    ReportBuilder builder(result);
    builder.add_entry("model", tree_);
    const Dims whole{ranks_ * rows, columns};
    const Dims origin{static_cast<std::int64_t>(rank) * rows, 0};
    const Dims shape{rows, columns};
    for (std::size_t i = 0; i < names_.size(); ++i) {
      builder.add_tensor(names_[i], DType::f32, whole, true);
      builder.add_shard({-1, 0, i * shard_bytes}, 0, origin, shape);
      builder.add_tensor(counters_[i], DType::f32, {}, false);
      builder.add_whole({assigned[i].value_id});
    }
    builder.add_entry("generator", R"({"generator":{"tensor":""},"type":"torch:cpu"})");
    builder.add_tensor("", DType::u8, {generator_bytes}, false);
    builder.add_whole({assigned.back().value_id});
    return std::move(builder).finish();
  }

  void write_without_data(const Path& folder, const FileRecord& record) const {
    std::ofstream(folder / record.name, std::ios::binary) << header_;
    resize_file(folder / record.name, record.header_bytes + record.data_bytes);
  }

  static std::uint64_t bytes_read() {
    std::string label;
    std::uint64_t bytes = 0;
    if (!(std::ifstream("/proc/self/io") >> label >> bytes))
      fail(Kind::storage, "cannot read /proc/self/io");
    return bytes;
  }

  std::int64_t ranks_;
  std::vector<std::string> names_;
  std::vector<std::string> counters_;
  std::string tree_;
  std::string header_;
  std::uint64_t header_checksum_ = 0;
};

}  // namespace
}  // namespace headrace

int main(int count, char** words) {
  const std::span arguments(words, static_cast<std::size_t>(count));
  const std::int64_t ranks = arguments.size() == 4 ? std::stol(arguments[1]) : 0;
  if (ranks < 4) {
    std::cerr << "usage: commit_timer RANKS TENSORS DIRECTORY, with at least 4 ranks\n";
    return 2;
  }
  const headrace::LargeJob job(ranks, std::stol(arguments[2]));
  const headrace::Path root = std::filesystem::absolute(arguments[3]);
  job.commit(root);
  job.restore(root / "step-1", ranks);
  job.restore(root / "step-1", ranks * 3 / 4);
}
