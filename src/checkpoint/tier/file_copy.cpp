#include "checkpoint/tier/file_copy.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

#include "base/errors.h"
#include "checkpoint/repository/step_reading.h"
#include "headrace/op.h"
#include "memory/pool.h"
#include "simd/kernels.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr std::size_t copy_block_bytes = 8 << 20;
constexpr std::size_t most_files_at_once = 4;
constexpr std::size_t most_parts_at_once = 6;

std::string checked_header(const Path& path, const FileRecord& record) try {
  std::string header = storage_for(path).open(path)->read_start(record.header_bytes);
  if (simd::kernels().checksum(header.data(), header.size()) != record.header_checksum)
    fail(Kind::damaged, "its header does not match its checksum");
  return header;
} catch (const Error& error) {
  rethrow_with_path(path, error);
}

// Copies files one after another, through blocks that it reuses.
class FileCopier {
 public:
  FileCopier(const Path& to, std::size_t budget)
      : to_(to), budget_(budget), needs_order_(storage_for(to).write_parallelism(to).needs_order) {}

  void copy(const ChecksummedFile& file, const Path& from) const {
    const FileRecord& record = file.record();
    const std::uint64_t size = record.header_bytes + record.data_bytes;
    const timeline::Span span("copy file", size);
    const auto target = storage_for(to_).create(to_ / record.name, size, Io::direct);
    if (record.header_bytes > 0) {
      const std::string header = checked_header(from / record.name, record);
      const auto aligned = std::make_shared<Pages>(header.size());
      std::memcpy(aligned->data(), header.data(), header.size());
      target->write_shared(aligned->data(), header.size(), 0, aligned);
    }
    const std::uint64_t stride = stride_in(record);
    pool_->set_budget(room_for(size, Pool::charge(stride)));
    for (std::uint64_t at = 0; at < record.data_bytes; at += stride) {
      const std::uint64_t end = std::min(at + stride, record.data_bytes);
      const std::size_t padded = round_up(end - at, io_alignment);
      const Block block = pool_->acquire(at == 0 ? padded : stride);
      file.read(at, end, block->data(), Io::direct);
      file.check(at, end, block->data());
      target->write_shared(block->data(), padded, record.header_bytes + at, block);
    }
    target->finish(size);
  }

  // Makes the file from `same`, which is in the same store. Returns false if that cannot be done.
  bool duplicate(const ChecksummedFile& file, const Path& same, bool checks,
                 PendingWarnings& warnings) const try {
    const FileRecord& record = file.record();
    const timeline::Span span("duplicate file");
    const Storage& storage = storage_for(same);
    // A disk tells a file's size for nothing, and a store cannot change an object in place.
    const bool is_cut = !needs_order_ && storage.status(same).value_or(FileStatus()).bytes !=
                                             record.header_bytes + record.data_bytes;
    if (checks || is_cut) check(file, same);
    return storage.duplicate(same, to_ / record.name);
  } catch (const Error& error) {
    if (error.kind() != Kind::damaged && error.system_code() != ENOENT) throw;
    warnings.add(text(error.what(), "; the next step gets a new copy of that file"));
    return false;
  }

 private:
  [[nodiscard]] std::uint64_t stride_in(const FileRecord& record) const {
    return std::max<std::uint64_t>(std::min(copy_block_bytes, budget_) / record.chunk_bytes, 1) *
           record.chunk_bytes;
  }

  // Throws unless the file at `same` matches the checksums of `file`.
  void check(const ChecksummedFile& file, const Path& same) const {
    const FileRecord& record = file.record();
    std::ignore = checked_header(same, record);
    const std::uint64_t stride = stride_in(record);
    pool_->set_budget(Pool::charge(stride));
    const Block block = pool_->acquire(stride);
    try {
      const auto stored =
          storage_for(same).open_folder(same.parent_path())->open(same.filename(), Io::direct);
      if (stored->size() != record.header_bytes + record.data_bytes)
        fail(Kind::damaged, "it does not have the size that it was written with");
      for (std::uint64_t at = 0; at < record.data_bytes; at += stride) {
        const std::uint64_t end = std::min(at + stride, record.data_bytes);
        const std::size_t count =
            stored->read(block->data(), round_up(end - at, io_alignment), record.header_bytes + at);
        // The error of `check` would name the local file.
        if (count < end - at || attempt([&] { file.check(at, end, block->data()); }))
          fail(Kind::damaged, "its bytes do not match their checksums");
      }
    } catch (const Error& error) {
      rethrow_with_path(same, error);
    }
  }

  // An upload keeps each block until its part is complete and sent, so it needs room for one part
  // whatever the budget.
  [[nodiscard]] std::size_t room_for(std::uint64_t file_bytes, std::size_t block_bytes) const {
    if (!needs_order_) return block_bytes;
    const std::size_t part = upload_part_bytes(file_bytes);
    return std::clamp(budget_, part + (2 * block_bytes),
                      (most_parts_at_once * part) + (2 * block_bytes));
  }

  const Path& to_;
  const std::size_t budget_;
  const bool needs_order_;
  const std::shared_ptr<Pool> pool_ = std::make_shared<Pool>(0);
};

}  // namespace

void copy_files(CheckpointSource& source, const std::vector<FileOrder>& files,
                const Path& directory, const Path& folder, std::optional<std::size_t> memory_budget,
                PendingWarnings& warnings) {
  const std::size_t threads = std::min(files.size(), most_files_at_once);
  if (threads == 0) return;
  std::mutex source_mutex;
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    const auto failure = attempt([&] {
      const FileCopier copier(folder, memory_budget.value_or(SIZE_MAX) / threads);
      for (std::size_t i = next++; i < files.size(); i = next++) {
        std::unique_lock lock(source_mutex);
        const auto file = source.open(files[i].file);
        file->check_size_and_header();
        lock.unlock();
        const auto& [index, same, checks] = files[i];
        if (same.empty() || !copier.duplicate(*file, directory / same, checks, warnings))
          copier.copy(*file, source.path());
      }
    });
    next = files.size();
    if (failure) std::rethrow_exception(failure);
  };

  std::vector<Stream> streams;
  while (streams.size() + 1 < threads) streams.emplace_back(Device(), 1, "checkpoint tier writer");
  std::vector<Task> tasks;
  const auto failure = attempt([&] {
    for (const Stream& stream : streams) tasks.push_back(submit(stream, {.run = work}));
    work();
  });
  for (const Task& task : tasks) task.settle();
  if (failure) std::rethrow_exception(failure);
  for (const Task& task : tasks) task.wait();
}

}  // namespace headrace
