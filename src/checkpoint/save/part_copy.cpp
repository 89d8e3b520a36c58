#include "checkpoint/save/part_copy.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <random>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/summary.h"
#include "checkpoint/repository/step_reading.h"
#include "checkpoint/restore/checkpoint_source.h"
#include "memory/pages.h"
#include "simd/kernels.h"
#include "trace/timeline.h"

namespace headrace {
namespace {

constexpr std::string_view part_infix = ".part";
constexpr std::string_view copy_key = R"(,"copy":")";
constexpr std::string_view hashes_key = R"(","hashes":")";
constexpr std::size_t words_per_member = 4;
constexpr std::size_t part_read_bytes = 8 << 20;

// The number makes the header of each copy different, so its checksum in a manifest tells the copy.
std::string new_copy_number() {
  std::random_device random;
  const std::uint64_t number = (std::uint64_t{random()} << 32) | random();
  return to_hex({&number, 1});
}

std::string checked_header(const Folder& folder, const FileRecord& record) {
  std::string header = folder.open(record.name, Io::buffered)->read_start(record.header_bytes);
  if (simd::kernels().checksum(header.data(), header.size()) != record.header_checksum)
    fail(Kind::damaged, "the header of ", (folder.path() / record.name).native(), " is damaged");
  return header;
}

// Passes the checked bytes of the chunks in [begin, end) to `take`, for as long as it returns true.
// They come from storage itself, and not from the page cache.
bool read_checked(const Folder& folder, const FileRecord& record, std::uint64_t begin,
                  std::uint64_t end,
                  const std::function<bool(const std::byte*, std::size_t, std::uint64_t)>& take) {
  ChecksummedFile file(folder, record);
  file.check_size_and_header();
  const std::size_t step = round_up(part_read_bytes, record.chunk_bytes);
  const Pages buffer(round_up(std::min(step, end - begin), io_alignment));
  for (std::uint64_t at = begin; at < end; at += step) {
    const std::uint64_t stop = std::min(at + step, end);
    file.read(at, stop, buffer.data(), Io::direct);
    file.check(at, stop, buffer.data());
    if (!take(buffer.data(), stop - at, at)) return false;
  }
  return true;
}

// Moves a file's checksums from the metadata file into its record.
void fetch_checksums(const Folder& folder, const Manifest& manifest, FileRecord& record) {
  if (!record.checksums_at || !manifest.metadata_file) return;
  const FileRecord& metadata = manifest.files[*manifest.metadata_file];
  const std::uint64_t first = *record.checksums_at;
  const std::size_t bytes = record.chunks() * sizeof(std::uint64_t);
  const std::uint64_t begin = first / metadata.chunk_bytes * metadata.chunk_bytes;
  std::string chunks;
  read_checked(folder, metadata, begin,
               std::min(round_up(first + bytes, metadata.chunk_bytes), metadata.data_bytes),
               [&](const std::byte* data, std::size_t count, std::uint64_t) {
                 chunks.append(reinterpret_cast<const char*>(data), count);
                 return true;
               });
  record.checksums.resize(record.chunks());
  chunks.copy(reinterpret_cast<char*>(record.checksums.data()), bytes, first - begin);
  record.checksums_at.reset();
}

FileRecord named_as(FileRecord record, const Path& path) {
  record.name = path.filename();
  return record;
}

}  // namespace

std::optional<PartName> PartName::of(std::string_view file) {
  const std::size_t at = file.rfind(part_infix);
  if (at == std::string_view::npos) return std::nullopt;
  PartName name{std::string(file.substr(0, at))};
  std::from_chars(file.data() + at + part_infix.size(), file.data() + file.size(), name.number);
  return name.number >= 0 && name.file() == file ? std::optional(name) : std::nullopt;
}

std::string PartName::file() const {
  return stem + std::string(part_infix) + std::to_string(number) + std::string(safetensors_suffix);
}

bool is_same_copy(const FileRecord& a, const FileRecord& b) {
  if (a.header_bytes == 0 || a.header_checksum != b.header_checksum ||
      a.header_bytes != b.header_bytes || a.data_bytes != b.data_bytes) {
    return false;
  }
  const auto name = PartName::of(a.name);
  return name && name->number > 0;
}

std::string part_metadata(const std::vector<PartMember>& members) {
  std::vector<std::uint64_t> words;
  for (const auto& [identity, hash, offset] : members)
    words.insert(words.end(), {identity, hash.low, hash.high, offset});
  return text(copy_key, new_copy_number(), hashes_key, to_hex(words), '"');
}

std::shared_ptr<PartCopy> PartCopy::read(const Folder& folder, const Manifest& manifest,
                                         FileRecord record) {
  const std::string header = checked_header(folder, record);
  const std::size_t key = header.find(hashes_key);
  const std::size_t begin = key == std::string::npos ? header.size() : key + hashes_key.size();
  const std::vector<std::uint64_t> words =
      from_hex(std::string_view(header).substr(begin, header.find('"', begin) - begin));
  std::vector<PartMember> members;
  for (std::size_t i = 0; i + words_per_member <= words.size(); i += words_per_member)
    members.push_back({words[i], {words[i + 1], words[i + 2]}, words[i + 3]});
  if (members.empty() || record.data_bytes == 0 ||
      !std::ranges::is_sorted(members, {}, &PartMember::identity)) {
    fail(Kind::damaged, (folder.path() / record.name).native(), " has no valid list of hashes");
  }
  fetch_checksums(folder, manifest, record);
  return std::make_shared<PartCopy>(std::move(record), std::move(members));
}

bool PartCopy::check(const Path& path, const std::atomic<bool>& is_cancelled) const {
  const timeline::Span span("check reused file", record_.data_bytes);
  return read_checked(*open_step(path.parent_path()), named_as(record_, path), 0,
                      record_.data_bytes, [&](auto...) { return !is_cancelled; });
}

std::shared_ptr<PartCopy> PartCopy::rewrite(const Path& from, const Path& to) const {
  const timeline::Span span("copy reused file", record_.data_bytes);
  const auto folder = open_step(from.parent_path());
  FileRecord record = named_as(record_, from);
  std::string header = checked_header(*folder, record);
  header.replace(header.find(copy_key) + copy_key.size(), checksum_digits, new_copy_number());

  const std::uint64_t bytes = header.size() + record.data_bytes;
  const auto file = storage_for(to).create(to, bytes, Io::buffered);
  file->write(header.data(), header.size(), 0);
  read_checked(*folder, record, 0, record.data_bytes,
               [&](const std::byte* data, std::size_t count, std::uint64_t at) {
                 file->write(data, count, header.size() + at);
                 return true;
               });
  file->finish(bytes);
  record.header_checksum = simd::kernels().checksum(header.data(), header.size());
  return std::make_shared<PartCopy>(std::move(record), members_);
}

}  // namespace headrace
