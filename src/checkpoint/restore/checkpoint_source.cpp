#include "checkpoint/restore/checkpoint_source.h"
#include "checkpoint/restore/edited_files.h"

#include <algorithm>

#include "base/errors.h"
#include "checkpoint/repository/step_reading.h"
#include "memory/pages.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

const std::byte* source_of(const hr_box& copy) { return static_cast<const std::byte*>(copy.src); }

// Returns whether the copies are a few contiguous runs, in the order of their sources, and take no
// byte twice. Many short runs are faster to copy in a pass of their own.
bool are_few_runs(std::span<const hr_box> copies) {
  constexpr std::size_t most = 32;
  const auto overlap = [](const hr_box& a, const hr_box& b) {
    return source_of(a) + a.run > source_of(b);
  };
  return !copies.empty() && copies.size() <= most &&
         std::ranges::all_of(copies, [](const hr_box& copy) { return copy.rank == 0; }) &&
         std::ranges::adjacent_find(copies, overlap) == copies.end();
}

// Returns the checksum of a chunk, and makes the parts of those runs that lie in it.
std::uint64_t scatter_chunk(const std::byte* chunk, std::size_t bytes,
                            std::span<const hr_box> runs) {
  std::vector<simd::Destination> destinations;
  const std::byte* next = chunk;
  for (const hr_box& run : runs) {
    const std::byte* const begin = std::max(source_of(run), chunk);
    const std::byte* const end = std::min(source_of(run) + run.run, chunk + bytes);
    if (begin >= end) continue;
    destinations.push_back({nullptr, static_cast<std::size_t>(begin - next)});
    destinations.push_back({static_cast<std::byte*>(run.dst) + (begin - source_of(run)),
                            static_cast<std::size_t>(end - begin)});
    next = end;
  }
  destinations.push_back({nullptr, static_cast<std::size_t>(chunk + bytes - next)});
  return simd::kernels().scatter(chunk, destinations.data(), destinations.size());
}

}  // namespace

ChecksummedFile::ChecksummedFile(const Folder& folder, const FileRecord& record,
                                 Metadata::Fetch fetch) try
    : record_(record),
      path_(folder.path() / record.name),
      fetch_(std::move(fetch)),
      buffered_(folder.open(record.name, Io::buffered)),
      direct_(folder.open(record.name, buffered_->size() ? Io::direct : Io::buffered)) {
} catch (const Error& error) {
  rethrow_with_path(folder.path() / record.name, error);
}

ChecksummedFile::ChecksummedFile(const Path& folder, const FileRecord& record,
                                 Metadata::Fetch fetch)
    : record_(record), path_(folder / record.name), fetch_(std::move(fetch)) {}

void ChecksummedFile::check_size_and_header() {
  if (header_checked_) return;
  if (record_.checksums_at) {
    const std::string bytes =
        fetch_({*record_.checksums_at, record_.chunks() * sizeof(std::uint64_t)});
    fetched_checksums_.resize(record_.chunks());
    bytes.copy(reinterpret_cast<char*>(fetched_checksums_.data()), bytes.size());
  }
  if (buffered_) compare_size_and_header();
  header_checked_ = true;
}

void ChecksummedFile::compare_size_and_header() const try {
  const auto size = buffered_->size();
  const std::uint64_t expected = record_.header_bytes + record_.data_bytes;
  if (!size) fail(Kind::damaged, "it is not a regular file");
  if (*size != expected) fail(Kind::damaged, "it has ", *size, " bytes instead of ", expected);
  if (record_.header_bytes > 0) {
    const std::string header = buffered_->read_start(record_.header_bytes);
    if (simd::kernels().checksum(header.data(), header.size()) != record_.header_checksum) {
      fail(Kind::damaged, "its header does not match its checksum");
    }
  }
} catch (const Error& error) {
  rethrow_with_path(path_, error);
}

bool ChecksummedFile::is_cached(std::uint64_t begin, std::uint64_t end) const noexcept {
  return buffered_ && buffered_->is_cached(record_.header_bytes + begin, end - begin);
}

void ChecksummedFile::read(std::uint64_t begin, std::uint64_t end, std::byte* to, Io io) const try {
  if (!buffered_) fail(Kind::invalid, "it is on the disk of another node");
  const std::uint64_t offset = record_.header_bytes + begin;
  const std::size_t count = io == Io::direct
                                ? direct_->read(to, round_up(end - begin, io_alignment), offset)
                                : buffered_->read(to, end - begin, offset);
  if (count < end - begin)
    fail(Kind::damaged, "it ends at byte ", offset + count, ", but should have ",
         record_.header_bytes + record_.data_bytes, " bytes");
} catch (const Error& error) {
  rethrow_with_path(path_, error);
}

bool ChecksummedFile::lend(std::uint64_t begin, std::uint64_t end,
                           const std::function<void(const std::byte*)>& use) const try {
  return buffered_ && buffered_->lend(end - begin, record_.header_bytes + begin, use);
} catch (const Error& error) {
  if (error.kind() != Kind::storage) throw;  // It comes from `use`, and names the file already.
  rethrow_with_path(path_, error);
}

void ChecksummedFile::check(std::uint64_t begin, std::uint64_t end, const std::byte* data,
                            std::span<const hr_box> copies) const try {
  if (is_foreign_) {
    if (crcs_ != nullptr) crcs_->take(begin, end, data);
    return simd::kernels().copy_boxes(copies.data(), copies.size(), true);
  }
  const bool in_one_pass = are_few_runs(copies);
  const auto& checksums = record_.checksums_at ? fetched_checksums_ : record_.checksums;
  if (checksums.size() != record_.chunks()) fail(Kind::damaged, "its checksums cannot be read");
  for (std::uint64_t at = begin; at < end; at += record_.chunk_bytes) {
    const std::size_t bytes = std::min(record_.chunk_bytes, end - at);
    const std::byte* const chunk = data + (at - begin);
    const std::uint64_t checksum =
        in_one_pass ? scatter_chunk(chunk, bytes, copies) : simd::kernels().checksum(chunk, bytes);
    if (checksum != checksums[at / record_.chunk_bytes]) {
      fail(Kind::damaged, "the ", bytes, " bytes from offset ", record_.header_bytes + at,
           " do not match their checksum");
    }
  }
  if (!in_one_pass) simd::kernels().copy_boxes(copies.data(), copies.size(), true);
} catch (const Error& error) {
  rethrow_with_path(path_, error);
}

CheckpointSource::CheckpointSource(const Path& folder)
    : folder_(open_step(folder)),
      metadata_(accept_edits(*folder_, manifest_in(*folder_)), fetcher()),
      files_(manifest().files.size()) {
  open_files();
}

CheckpointSource::CheckpointSource(std::unique_ptr<Folder> folder,
                                   const std::function<Reach(const FileRecord&)>& reach_of)
    : folder_(std::move(folder)),
      metadata_(manifest_in(*folder_), fetcher()),
      files_(manifest().files.size()) {
  for (const FileRecord& record : manifest().files) reach_.push_back(reach_of(record));
  if (std::ranges::count(reach_, Reach::shared) == std::ssize(reach_)) reach_.clear();
  open_files();
}

CheckpointSource::CheckpointSource(std::unique_ptr<Folder> folder, Manifest manifest,
                                   PieceLocator locator)
    : folder_(std::move(folder)),
      metadata_(std::move(manifest)),
      locator_(std::move(locator)),
      files_(metadata_.manifest().files.size()) {
  open_files();
}

void CheckpointSource::prefetch_files() const {
  std::vector<std::string> names;
  for (const FileRecord& file : manifest().files) names.push_back(file.name);
  folder_->prefetch(names);
}

void CheckpointSource::prefetch_files(const ItemsByFile& items) const {
  std::vector<std::string> names;
  for (const auto& [index, of_file] : items) {
    if (!files_.at(index) && can_read(index)) names.push_back(manifest().files[index].name);
  }
  if (!names.empty()) folder_->prefetch(names);
}

void CheckpointSource::open_files() {
  if (keeps_files_open()) prefetch_files();
  // A file that cannot be opened now fails again, and throws, if it is needed.
  for (std::size_t i = 0; keeps_files_open() && i < files_.size(); ++i)
    std::ignore = attempt([&] { open(i); });
}

std::shared_ptr<ChecksummedFile> CheckpointSource::open(std::size_t index) {
  if (files_.at(index)) return files_[index];
  const FileRecord& record = manifest().files[index];
  auto file = can_read(index) ? std::make_shared<ChecksummedFile>(*folder_, record, fetcher())
                              : std::make_shared<ChecksummedFile>(path(), record, fetcher());
  if (keeps_files_open() || index == manifest().metadata_file) files_[index] = file;
  return file;
}

std::unique_ptr<ChecksummedFile> CheckpointSource::checksums_of(std::size_t index) {
  auto file = std::make_unique<ChecksummedFile>(path(), manifest().files.at(index), fetcher());
  file->check_size_and_header();
  return file;
}

void CheckpointSource::hold_files() {
  holds_files_ = true;
  prefetch_files();
  for (std::size_t i = 0; i < files_.size(); ++i) open(i);
  for (const auto& file : files_) file->check_size_and_header();
}

Metadata::Fetch CheckpointSource::fetcher() {
  return [this](MetadataRange range) { return read_metadata(range); };
}

std::string CheckpointSource::read_metadata(MetadataRange range) {
  if (range.bytes == 0) return {};
  if (range.offset < metadata_chunks_begin_ ||
      range.offset + range.bytes > metadata_chunks_begin_ + metadata_chunks_.size()) {
    const auto file = open(manifest().metadata_file.value_or(files_.size()));
    file->check_size_and_header();
    const FileRecord& record = file->record();
    const std::uint64_t begin = range.offset / record.chunk_bytes * record.chunk_bytes;
    const std::uint64_t end =
        std::min(round_up(range.offset + range.bytes, record.chunk_bytes), record.data_bytes);
    std::string chunks(end - begin, '\0');
    auto* const data = reinterpret_cast<std::byte*>(chunks.data());
    file->read(begin, end, data, Io::buffered);
    file->check(begin, end, data);
    metadata_chunks_ = std::move(chunks);
    metadata_chunks_begin_ = begin;
  }
  return metadata_chunks_.substr(range.offset - metadata_chunks_begin_, range.bytes);
}

void CheckpointSource::read_file(std::size_t index,
                                 const std::function<void(std::string_view)>& take) {
  const auto file = open(index);
  file->check_size_and_header();
  const FileRecord& record = file->record();
  std::string chunk(std::min(record.chunk_bytes, record.data_bytes), '\0');
  auto* const data = reinterpret_cast<std::byte*>(chunk.data());
  for (std::uint64_t at = 0; at < record.data_bytes; at += chunk.size()) {
    const std::uint64_t end = std::min(at + chunk.size(), record.data_bytes);
    file->read(at, end, data, Io::buffered);
    file->check(at, end, data);
    take(std::string_view(chunk).substr(0, end - at));
  }
}

}  // namespace headrace
