#pragma once

#include <functional>
#include <span>

#include "checkpoint/restore/crc_check.h"
#include "checkpoint/restore/metadata.h"
#include "checkpoint/restore/read_item.h"
#include "storage/storage.h"

namespace headrace {

// One open file of a committed checkpoint. The file is a header followed by data, and the manifest
// has a checksum for the header and for each chunk of the data. Offsets count from the start of the
// data. Every error names the file, and lost or changed bytes are Kind::damaged.
class ChecksummedFile {
 public:
  // Opens the file, and reads nothing. It stays readable after a writer has deleted it.
  // `fetch` gives its checksums, if those are in the metadata file.
  ChecksummedFile(const Folder& folder, const FileRecord& record, Metadata::Fetch fetch = {});
  // Opens nothing. It cannot read, but checks what another rank has read.
  ChecksummedFile(const Path& folder, const FileRecord& record, Metadata::Fetch fetch);

  [[nodiscard]] const FileRecord& record() const noexcept { return record_; }

  // Fetches the checksums, and compares the file's size and header with the manifest. It must be
  // called before `check`, and does nothing once it has succeeded.
  void check_size_and_header();

  // Makes `check` hand the bytes to `crcs`, or ignore them if that is null. This is for another
  // tool's file, whose chunks have no checksums, and is called before each batch of reads.
  void check_with(CrcCheck* crcs) noexcept {
    is_foreign_ = true;
    crcs_ = crcs;
  }
  [[nodiscard]] bool is_foreign() const noexcept { return is_foreign_; }
  [[nodiscard]] bool has_crcs() const noexcept { return crcs_ != nullptr; }

  // The remaining calls are thread-safe. The range [begin, end) must consist of whole chunks,
  // except in a buffered read that is not checked.

  // Returns whether the bytes come from a server or another rank, and so never from the page cache.
  [[nodiscard]] bool is_remote() const noexcept { return !buffered_ || buffered_->is_remote(); }
  // Returns whether the page cache holds most of the range.
  [[nodiscard]] bool is_cached(std::uint64_t begin, std::uint64_t end) const noexcept;
  // Reads the range, which the caller must then `check`. For Io::direct, `to` must be aligned to
  // `io_alignment`, and have room for the size rounded up to that.
  void read(std::uint64_t begin, std::uint64_t end, std::byte* to, Io io) const;
  // Does as RandomAccessFile::lend does. `use` must `check` the range.
  bool lend(std::uint64_t begin, std::uint64_t end,
            const std::function<void(const std::byte*)>& use) const;
  // Compares what `read` gave with the checksums, and makes the host's `copies` from those bytes.
  // Where it can, one pass does both, which is why reading and checking are separate calls.
  void check(std::uint64_t begin, std::uint64_t end, const std::byte* data,
             std::span<const hr_box> copies = {}) const;

 private:
  void compare_size_and_header() const;

  const FileRecord& record_;
  Path path_;
  Metadata::Fetch fetch_;
  std::vector<std::uint64_t> fetched_checksums_;
  std::unique_ptr<RandomAccessFile> buffered_;
  std::unique_ptr<RandomAccessFile> direct_;
  bool header_checked_ = false;
  bool is_foreign_ = false;
  CrcCheck* crcs_ = nullptr;
};

// Says where another tool stored a piece. See foreign_source.h.
struct PieceLocation {
  std::uint64_t offset = 0;  // of its first element in the file
  Dims strides;              // in bytes
  std::optional<CrcRange> checksum{};
};
using PieceLocator = std::function<PieceLocation(const StoredPiece&)>;

// Says how one rank can read a file, from worst to best.
enum class Reach : std::uint8_t {
  none,    // It is on another node's disk only.
  shared,  // It is where all ranks can read it.
  local,   // It is on this node's disk.
};

// All that a reader may know of one checkpoint: its metadata, and checked reads of its files. A
// restore, the verifier and the command all read through it. It is not thread-safe, but reads of
// the files that it gives are.
class CheckpointSource {
 public:
  // A checkpoint with at most this many files keeps them all open from the start, so that a
  // writer's retention cannot take them away. Of a larger checkpoint, a reader opens only the files
  // that it needs, and at most this many at a time.
  static constexpr std::size_t max_open_files = 64;

  // Opens a step's folder, whatever it is called. Throws if the manifest is damaged. Damage to any
  // other file is reported only when that file is used.
  explicit CheckpointSource(const Path& folder);
  // Opens a step whose files lie in several places. `reach_of` is asked about each, and must not
  // give `none` for the metadata file. A file out of reach is read only within
  // `share_reads_during`.
  CheckpointSource(std::unique_ptr<Folder> folder,
                   const std::function<Reach(const FileRecord&)>& reach_of);
  // Opens another tool's files. `foreign_source` calls this.
  CheckpointSource(std::unique_ptr<Folder> folder, Manifest manifest, PieceLocator locator);

  [[nodiscard]] bool is_foreign() const noexcept { return locator_ != nullptr; }
  [[nodiscard]] PieceLocation locate(const StoredPiece& piece) const { return locator_(piece); }

  [[nodiscard]] const Path& path() const noexcept { return folder_->path(); }
  [[nodiscard]] Metadata& metadata() noexcept { return metadata_; }
  [[nodiscard]] const Manifest& manifest() const noexcept { return metadata_.manifest(); }
  [[nodiscard]] bool keeps_files_open() const noexcept {
    return holds_files_ || files_.size() <= max_open_files;
  }
  // Opens all files now, however many there are, and keeps them open. Throws unless each has its
  // size and header.
  void hold_files();

  // Returns this rank's reach to each file, or nothing if that is `shared` for all of them.
  [[nodiscard]] const std::vector<Reach>& reach() const noexcept { return reach_; }
  [[nodiscard]] bool can_read(std::size_t index) const {
    return reach_.empty() || reach_.at(index) != Reach::none;
  }

  // Returns a file by its index in the manifest. Nothing of the file has been checked yet.
  std::shared_ptr<ChecksummedFile> open(std::size_t index);
  // Lets a store look up these files all at once, if they are not open already.
  void prefetch_files(const ItemsByFile& items) const;
  // Returns a file that can only check, and is ready to.
  std::unique_ptr<ChecksummedFile> checksums_of(std::size_t index);
  // Passes all the data of a file to `take`, in order, one checked chunk at a time.
  void read_file(std::size_t index, const std::function<void(std::string_view)>& take);

  // If this is set, it places those of the items' chunks that the ranks read together, after the
  // work on the streams, and returns them.
  std::function<ChunkSet(const ItemsByFile&, std::span<const Stream>)> read_shared;

 private:
  void prefetch_files() const;
  void open_files();
  Metadata::Fetch fetcher();
  std::string read_metadata(MetadataRange range);

  std::unique_ptr<Folder> folder_;
  Metadata metadata_;
  PieceLocator locator_;
  std::vector<std::shared_ptr<ChecksummedFile>> files_;  // null where a file is not kept open
  std::vector<Reach> reach_;
  bool holds_files_ = false;
  // The chunks of the metadata file that were read last. Neighbouring files' checksums share them.
  std::string metadata_chunks_;
  std::uint64_t metadata_chunks_begin_ = 0;
};

}  // namespace headrace
