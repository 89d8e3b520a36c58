#include "checkpoint/save/file_set_writer.h"

#include <cstring>
#include <utility>

#include "checkpoint/format/safetensors.h"
#include "simd/kernels.h"
#include "trace/timeline.h"

namespace headrace {

void FileSetWriter::start(const Path& folder, const Task& made,
                          const std::shared_ptr<const void>& holds) {
  opened_ = submit(resources_.writers.front(), {.after = {made},
                                                .run = [this, &folder] { open_files(folder); },
                                                .holds = holds,
                                                .name = "open files"});
  stager.on_failure = [this] { cancel_files(); };
  stager.start(
      resources_, [this, holds](StagedBlock staged) { write_when_ready(std::move(staged), holds); },
      holds);
}

void FileSetWriter::open_files(const Path& folder) {
  for (const FileLayout& file : stager.plan().files()) {
    SafetensorsHeader builder(SafetensorsHeader::Use::checkpoint,
                              header_metadata.empty() ? "" : header_metadata[records_.size()]);
    for (const WriteItem* item : file.tensors) builder.add(item->key, item->tensor);
    const std::string header = std::move(builder).finish();
    records_.push_back({file.name, header.size(),
                        simd::kernels().checksum(header.data(), header.size()), file.bytes,
                        stager.chunk_bytes()});

    auto made =
        storage_for(folder).create(folder / file.name, header.size() + file.bytes, Io::direct);
    const Pages aligned(header.size());
    std::memcpy(aligned.data(), header.data(), header.size());
    made->write(aligned.data(), header.size(), 0);
    const std::scoped_lock lock(files_mutex_);
    if (is_cancelled_) made->cancel();
    files_.push_back(std::move(made));
  }
}

// An upload keeps the blocks that follow a missing one, and the stager would wait for them for
// ever.
void FileSetWriter::cancel_files() {
  const std::scoped_lock lock(files_mutex_);
  is_cancelled_ = true;
  for (const auto& file : files_) file->cancel();
}

std::vector<std::unique_ptr<WritableFile>> FileSetWriter::take_files() {
  const std::scoped_lock lock(files_mutex_);
  return std::exchange(files_, {});
}

void FileSetWriter::write_when_ready(StagedBlock staged, const std::shared_ptr<const void>& holds) {
  Op op{.after = staged.device_copies,
        .holds = holds,
        .name = "write",
        .bytes = staged.range.end - staged.range.begin};
  op.after.push_back(opened_);
  // The op does not run if a copy into the block has failed.
  const std::shared_ptr<bool> is_written(new bool(false), [this, holds](const bool* written) {
    if (!*written) cancel_files();
    delete written;
  });
  op.run = [this, is_written, staged = std::move(staged)] {
    stager.checksum_device_bytes(staged);
    const FileRange& range = staged.range;
    files_[range.file]->write_shared(staged.block->data(),
                                     round_up(range.end - range.begin, io_alignment),
                                     records_[range.file].header_bytes + range.begin, staged.block);
    *is_written = true;
  };
  const std::scoped_lock lock(mutex_);
  writes_.push_back(
      submit(resources_.writers[writes_.size() % resources_.writers.size()], std::move(op)));
}

void FileSetWriter::settle() {
  stager.settle();
  opened_.settle();
  for (const Task& write : writes_) write.settle();
}

std::vector<FileRecord> FileSetWriter::finish() {
  const auto files = take_files();
  opened_.wait();
  for (const Task& write : writes_) write.wait();
  stager.verify();
  const timeline::Span span("sync");
  for (std::size_t i = 0; i < files.size(); ++i) {
    records_[i].checksums = stager.checksums(i);
    files[i]->finish(records_[i].header_bytes + records_[i].data_bytes);
  }
  return std::move(records_);
}

}  // namespace headrace
