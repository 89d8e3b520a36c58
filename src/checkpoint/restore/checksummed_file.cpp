#include "checkpoint/restore/checksummed_file.h"

#include <algorithm>
#include <string>

#include "checkpoint/repository/step_reading.h"
#include "core/fail.h"
#include "memory/pages.h"
#include "simd/kernels.h"

namespace headrace {

StoredFile::StoredFile(const Folder& folder, const FileRecord& record) try
    : record_(record),
      path_(folder.path() / record.name),
      buffered_(folder.open(record.name, Io::buffered)),
      direct_(folder.open(record.name, buffered_->size() ? Io::direct : Io::buffered)) {
} catch (const Error& error) {
  blame(folder.path() / record.name, error);
}

void StoredFile::check_outline() try {
  if (outline_checked_) return;
  const auto size = buffered_->size();
  const std::uint64_t expected = record_.header_bytes + record_.data_bytes;
  if (!size) fail(Kind::damaged, "it is not a file");
  if (*size != expected) fail(Kind::damaged, "it has ", *size, " bytes instead of ", expected);
  if (record_.header_bytes > 0) {
    const std::string header = buffered_->read_start(record_.header_bytes);
    if (simd::kernels().checksum(header.data(), header.size()) != record_.header_checksum) {
      fail(Kind::damaged, "its header does not match its checksum");
    }
  }
  outline_checked_ = true;
} catch (const Error& error) {
  blame(path_, error);
}

bool StoredFile::is_cached(std::uint64_t begin, std::uint64_t end) const noexcept {
  return buffered_->is_cached(record_.header_bytes + begin, end - begin);
}

void StoredFile::read(std::uint64_t begin, std::uint64_t end, std::byte* to, bool direct) const
    try {
  const std::uint64_t offset = record_.header_bytes + begin;
  const std::size_t count = direct ? direct_->read(to, round_up(end - begin, io_alignment), offset)
                                   : buffered_->read(to, end - begin, offset);
  if (count < end - begin) fail(Kind::damaged, "it ends at byte ", offset + count);
} catch (const Error& error) {
  blame(path_, error);
}

void StoredFile::check(std::uint64_t begin, std::uint64_t end, const std::byte* data,
                       std::byte* copy) const try {
  const simd::Kernels& kernels = simd::kernels();
  for (std::uint64_t at = begin; at < end; at += record_.chunk_bytes) {
    const std::size_t bytes = std::min(record_.chunk_bytes, end - at);
    simd::Run chunk{data + (at - begin), bytes};
    const std::uint64_t checksum = copy != nullptr ? kernels.gather(copy + (at - begin), &chunk, 1)
                                                   : kernels.checksum(chunk.data, bytes);
    if (checksum != record_.checksums[at / record_.chunk_bytes]) {
      fail(Kind::damaged, "the ", bytes, " bytes from offset ", record_.header_bytes + at,
           " do not match their checksum");
    }
  }
} catch (const Error& error) {
  blame(path_, error);
}

void StoredFile::read_in_order(const std::function<void(std::string_view)>& take) const {
  std::string chunk(std::min(record_.chunk_bytes, record_.data_bytes), '\0');
  auto* const data = reinterpret_cast<std::byte*>(chunk.data());
  for (std::uint64_t at = 0; at < record_.data_bytes; at += chunk.size()) {
    const std::uint64_t end = std::min(at + chunk.size(), record_.data_bytes);
    read(at, end, data, false);
    check(at, end, data);
    take(std::string_view(chunk).substr(0, end - at));
  }
}

}  // namespace headrace
