#include "checkpoint/restore/verifier.h"

#include <algorithm>
#include <exception>
#include <map>
#include <set>

#include "base/errors.h"
#include "checkpoint/format/tiles.h"
#include "checkpoint/restore/foreign_source.h"
#include "headrace/stream.h"
#include "memory/pool.h"

namespace headrace {
namespace {

constexpr std::size_t scan_threads = 8;
constexpr std::size_t chunks_between_reports = 8 * scan_threads;

// Holds the failure of each chunk of a file, or null where the chunk is intact.
using ChunkFailures = std::vector<std::exception_ptr>;

// Checks the chunks of a file on several threads.
class Verifier {
 public:
  Verifier() {
    while (streams_.size() < scan_threads) streams_.emplace_back(Device(), 0, "checkpoint check");
  }

  ChunkFailures scan(const ChecksummedFile& file,
                     const std::function<void(std::uint64_t)>& advance) {
    const FileRecord& record = file.record();
    const auto start_of = [&](std::size_t chunk) {
      return std::min(chunk * record.chunk_bytes, record.data_bytes);
    };
    ChunkFailures chunks(record.chunks());
    for (std::size_t first = 0; first < chunks.size(); first += chunks_between_reports) {
      const std::size_t last = std::min(first + chunks_between_reports, chunks.size());
      const auto check_from = [&](std::size_t chunk) {
        const Block block = pool_->acquire(record.chunk_bytes);
        for (; chunk < last; chunk += scan_threads) {
          chunks[chunk] = attempt([&] {
            file.read(start_of(chunk), start_of(chunk + 1), block->data(), Io::direct);
            file.check(start_of(chunk), start_of(chunk + 1), block->data());
          });
        }
      };
      std::vector<Task> tasks;
      tasks.reserve(scan_threads);
      for (std::size_t i = 0; i < std::min(scan_threads, last - first); ++i)
        tasks.push_back(submit(streams_[i], {.run = [&, i] { check_from(first + i); }}));
      for (const Task& task : tasks) task.settle();
      for (const Task& task : tasks) task.wait();
      advance(start_of(last) - start_of(first));
    }
    return chunks;
  }

 private:
  std::vector<Stream> streams_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(2 * max_chunk_bytes);
};

void add_problem(FileError& error, const std::exception_ptr& failure) try {
  if (failure) std::rethrow_exception(failure);
} catch (const Error& cause) {
  error.is_damage = error.is_damage || cause.kind() == Kind::damaged;
  error.problems.emplace_back(cause.what());
}

// Reports the first chunk that failed, and counts them all.
void add_problems(FileError& error, const ChunkFailures& chunks) {
  const auto failed = [](const std::exception_ptr& each) { return each != nullptr; };
  const auto count = std::ranges::count_if(chunks, failed);
  if (count > 0) add_problem(error, *std::ranges::find_if(chunks, failed));
  if (count > 1) error.problems.push_back(text(count, " of its ", chunks.size(), " chunks fail"));
}

bool touches_failure(const StoredPiece& piece, DType dtype, std::uint64_t chunk_bytes,
                     const ChunkFailures& chunks) {
  const std::uint64_t end = piece.offset + Tensor::over(nullptr, dtype, piece.shape).bytes();
  for (std::uint64_t chunk = piece.offset / chunk_bytes; chunk * chunk_bytes < end; ++chunk) {
    if (chunks[chunk]) return true;
  }
  return false;
}

struct FailedFile {
  FileError error;
  ChunkFailures chunks;
  std::set<std::pair<std::string_view, std::string_view>> named{};
};

// Lists, in each file's error, the tensors that have bytes in its failed chunks.
void name_lost_tensors(const Manifest& manifest, std::map<std::size_t, FailedFile>& failed) {
  if (failed.empty()) return;
  for (const EntryRecord& entry : manifest.entries) {
    for (const TensorRecord& tensor : entry.tensors) {
      const auto note = [&](const StoredPiece& tile, std::size_t file) {
        const auto found = failed.find(file);
        if (found == failed.end()) return;
        auto& [error, chunks, named] = found->second;
        if (touches_failure(tile, tensor.dtype, manifest.files[file].chunk_bytes, chunks) &&
            named.emplace(entry.name, tensor.name).second) {
          error.tensors.emplace_back(entry.name, tensor.name);
        }
      };
      const auto values =
          static_cast<std::size_t>(tensor.file_step == 0 ? 1 : tensor.ranks.front().count);
      for (const StoredPiece& piece : tensor.pieces) {
        for_each_tile(piece, [&](const StoredPiece& tile) {
          for (std::size_t i = 0; i < values; ++i) note(tile, tile.file + (i * tensor.file_step));
        });
      }
    }
  }
}

}  // namespace

std::vector<FileError> verify_files(CheckpointSource& source,
                                    const std::function<void(std::uint64_t)>& advance) {
  if (source.is_foreign()) return verify_foreign(source, advance);
  const Manifest& manifest = source.manifest();
  Verifier verifier;
  std::map<std::size_t, FailedFile> failed;
  for (std::size_t i = 0; i < manifest.files.size(); ++i) {
    const FileRecord& record = manifest.files[i];
    FileError error{record.name};
    ChunkFailures chunks;
    std::shared_ptr<ChecksummedFile> file;
    if (const auto failure = attempt([&] { file = source.open(i); })) {
      add_problem(error, failure);
      chunks.assign(record.chunks(), failure);
      advance(record.data_bytes);
    } else {
      add_problem(error, attempt([&] { file->check_size_and_header(); }));
      chunks = verifier.scan(*file, advance);
      add_problems(error, chunks);
    }
    advance(record.header_bytes);
    if (!error.problems.empty()) failed.emplace(i, FailedFile{std::move(error), std::move(chunks)});
  }

  name_lost_tensors(manifest, failed);
  std::vector<FileError> errors;
  errors.reserve(failed.size());
  for (auto& [index, each] : failed) errors.push_back(std::move(each.error));
  return errors;
}

}  // namespace headrace
