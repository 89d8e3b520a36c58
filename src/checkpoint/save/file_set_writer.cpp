#include "checkpoint/save/file_set_writer.h"

#include <cstring>
#include <utility>

#include "checkpoint/format/safetensors.h"
#include "simd/kernels.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

// Taking turns then delays a commit by at most a quarter.
constexpr int slow_storage_copies = 4;

}  // namespace

void Batch::start(const Path& folder, const Task& made, const std::shared_ptr<const void>& holds) {
  takes_turns_ =
      resources_.is_short_of_cores && resources_.storage_was_slow && snapshot.fits_at_once();
  opened_ = submit(resources_.writers.front(), {.after = {made},
                                                .run = [this, &folder] { open_files(folder); },
                                                .holds = holds,
                                                .name = "open files"});
  snapshot.take(
      resources_, [this, holds](Staged staged) { accept(std::move(staged), holds); }, holds);
}

void Batch::open_files(const Path& folder) {
  for (const FileLayout& layout : snapshot.layout().files()) {
    SafetensorsHeader builder;
    for (const Stored* stored : layout.tensors) builder.add(stored->key, stored->tensor);
    const std::string header = std::move(builder).finish();
    records_.push_back({layout.name, header.size(),
                        simd::kernels().checksum(header.data(), header.size()), layout.bytes,
                        snapshot.chunk_bytes()});

    const std::uint64_t room = header.size() + round_up(layout.bytes, io_alignment);
    files_.push_back(storage_for(folder).create(folder / layout.name, room, Io::direct));
    const Pages aligned(header.size());
    std::memcpy(aligned.data(), header.data(), header.size());
    files_.back()->write(aligned.data(), header.size(), 0);
  }
}

void Batch::accept(Staged staged, const std::shared_ptr<const void>& holds) {
  const std::scoped_lock lock(mutex_);
  unwritten_.push_back(std::move(staged));
  ++accepted_;
  if (takes_turns_ && accepted_ < snapshot.block_count()) return;
  if (writes_.empty()) first_write_at_ = Clock::now();
  for (Staged& each : std::exchange(unwritten_, {})) write_when_ready(std::move(each), holds);
}

void Batch::write_when_ready(Staged staged, const std::shared_ptr<const void>& holds) {
  Op op{.after = staged.arrivals,
        .holds = holds,
        .name = "write",
        .bytes = staged.slice.end - staged.slice.begin};
  op.after.push_back(opened_);
  op.run = [this, staged = std::move(staged)] {
    snapshot.inspect(staged);
    const Slice& slice = staged.slice;
    files_[slice.file]->write(staged.block->data(), round_up(slice.end - slice.begin, io_alignment),
                              records_[slice.file].header_bytes + slice.begin);
  };
  writes_.push_back(
      submit(resources_.writers[writes_.size() % resources_.writers.size()], std::move(op)));
}

void Batch::settle() {
  snapshot.settle();
  unwritten_.clear();  // of a snapshot that failed
  opened_.settle();
  for (const Task& write : writes_) write.settle();
}

std::vector<FileRecord> Batch::finish() {
  const auto files = std::move(files_);
  opened_.wait();
  for (const Task& write : writes_) write.wait();
  snapshot.verify();
  const timeline::Span span("sync");
  for (std::size_t i = 0; i < files.size(); ++i) {
    records_[i].checksums = snapshot.checksums(i);
    files[i]->finish(records_[i].header_bytes + records_[i].data_bytes);
  }
  resources_.storage_was_slow = !writes_.empty() && Clock::now() - first_write_at_ >
                                                        slow_storage_copies * snapshot.copy_time();
  return std::move(records_);
}

}  // namespace headrace
