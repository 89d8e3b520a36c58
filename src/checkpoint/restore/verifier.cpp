#include "checkpoint/restore/verifier.h"

#include <algorithm>
#include <exception>
#include <map>
#include <memory>
#include <set>
#include <tuple>

#include "checkpoint/repository/step_reading.h"
#include "core/fail.h"
#include "headrace/stream.h"
#include "memory/pool.h"

namespace headrace {
namespace {

constexpr std::size_t scan_threads = 8;
constexpr std::size_t chunks_between_reports = 8 * scan_threads;

// For each chunk of a file, why it could not be read or is not as written; null if it is whole.
using Verdicts = std::vector<std::exception_ptr>;

class Scanner {
 public:
  Scanner() {
    while (streams_.size() < scan_threads) streams_.emplace_back(Device(), 0, "checkpoint check");
  }

  Verdicts scan(const StoredFile& file, const std::function<void(std::uint64_t)>& advance) {
    const FileRecord& record = file.record();
    const auto start_of = [&](std::size_t chunk) {
      return std::min(chunk * record.chunk_bytes, record.data_bytes);
    };
    Verdicts verdicts(record.checksums.size());
    for (std::size_t first = 0; first < verdicts.size(); first += chunks_between_reports) {
      const std::size_t last = std::min(first + chunks_between_reports, verdicts.size());
      const auto check_from = [&](std::size_t chunk) {
        const Block block = pool_->acquire(record.chunk_bytes);
        for (; chunk < last; chunk += scan_threads) {
          verdicts[chunk] = attempt([&] {
            file.read(start_of(chunk), start_of(chunk + 1), block->data(), true);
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
    return verdicts;
  }

 private:
  std::vector<Stream> streams_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(2 * max_chunk_bytes);
};

void add_problem(Fault& fault, const std::exception_ptr& failure) try {
  if (failure) std::rethrow_exception(failure);
} catch (const Error& error) {
  fault.is_damage = fault.is_damage || error.kind() == Kind::damaged;
  fault.problems.emplace_back(error.what());
}

void add_problems(Fault& fault, const Verdicts& verdicts) {
  const auto failed = [](const std::exception_ptr& each) { return each != nullptr; };
  const auto count = std::ranges::count_if(verdicts, failed);
  if (count > 0) add_problem(fault, *std::ranges::find_if(verdicts, failed));
  if (count > 1) fault.problems.push_back(text(count, " of its ", verdicts.size(), " chunks fail"));
}

bool touches_failure(const StoredPiece& piece, DType dtype, std::uint64_t chunk_bytes,
                     const Verdicts& verdicts) {
  const std::uint64_t end = piece.offset + Tensor::over(nullptr, dtype, piece.shape).bytes();
  for (std::uint64_t chunk = piece.offset / chunk_bytes; chunk * chunk_bytes < end; ++chunk) {
    if (verdicts[chunk]) return true;
  }
  return false;
}

struct FailedFile {
  Fault fault;
  Verdicts verdicts;
  std::set<std::pair<std::string_view, std::string_view>> named{};
};

void name_lost_tensors(const Manifest& manifest, std::map<std::size_t, FailedFile>& failed) {
  for (const EntryRecord& entry : manifest.entries) {
    for (const TensorRecord& tensor : entry.tensors) {
      for (const StoredPiece& piece : tensor.pieces) {
        const auto found = failed.find(piece.file);
        if (found == failed.end()) continue;
        auto& [fault, verdicts, named] = found->second;
        if (touches_failure(piece, tensor.dtype, manifest.files[piece.file].chunk_bytes,
                            verdicts) &&
            named.emplace(entry.name, tensor.name).second) {
          fault.tensors.emplace_back(entry.name, tensor.name);
        }
      }
    }
  }
}

}  // namespace

Inspection::Inspection(const Path& folder)
    : folder_(open_step(folder)), manifest_(manifest_in(*folder_)), held_(manifest_.files.size()) {
  for (std::size_t i = 0; held_.size() <= most_open_files && i < held_.size(); ++i) {
    // A failure comes again when the file is read.
    std::ignore = attempt([&] { held_[i].emplace(*folder_, manifest_.files[i]); });
  }
}

StoredFile Inspection::open(std::size_t file) {
  std::optional<StoredFile>& held = held_.at(file);
  if (!held) return {*folder_, manifest_.files[file]};
  StoredFile taken = std::move(*held);
  held.reset();
  return taken;
}

std::vector<Fault> Inspection::verify(const std::function<void(std::uint64_t)>& advance) {
  Scanner scanner;
  std::map<std::size_t, FailedFile> failed;
  for (std::size_t i = 0; i < manifest_.files.size(); ++i) {
    const FileRecord& record = manifest_.files[i];
    Fault fault{record.name};
    Verdicts verdicts;
    std::optional<StoredFile> file;
    if (const auto failure = attempt([&] { file.emplace(open(i)); })) {
      add_problem(fault, failure);
      verdicts.assign(record.checksums.size(), failure);
      advance(record.data_bytes);
    } else {
      add_problem(fault, attempt([&] { file->check_outline(); }));
      verdicts = scanner.scan(*file, advance);
      add_problems(fault, verdicts);
    }
    advance(record.header_bytes);
    if (!fault.problems.empty())
      failed.emplace(i, FailedFile{std::move(fault), std::move(verdicts)});
  }

  name_lost_tensors(manifest_, failed);
  std::vector<Fault> faults;
  faults.reserve(failed.size());
  for (auto& [index, each] : failed) faults.push_back(std::move(each.fault));
  return faults;
}

void Inspection::read(std::size_t file, const std::function<void(std::string_view)>& take) {
  StoredFile stored = open(file);
  stored.check_outline();
  stored.read_in_order(take);
}

}  // namespace headrace
