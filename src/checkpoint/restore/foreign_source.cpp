#include "checkpoint/restore/foreign_source.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <utility>

#include "base/errors.h"
#include "checkpoint/repository/step_reading.h"
#include "checkpoint/restore/cast.h"
#include "checkpoint/restore/reader.h"
#include "memory/pool.h"

namespace headrace {
namespace {

// No checksum sets the size of a chunk here, so it is small, and a rank reads little beyond its
// part.
constexpr std::uint64_t foreign_chunk_bytes = 256 << 10;
constexpr std::size_t crc_threads = 8;
// An expanded tensor takes one item for each repeat of its stored elements.
constexpr std::int64_t most_repeats = 1 << 20;

class EmbeddedFile final : public RandomAccessFile {
 public:
  explicit EmbeddedFile(std::string_view bytes) : bytes_(bytes) {}

  [[nodiscard]] std::optional<std::uint64_t> size() const override { return bytes_.size(); }
  std::size_t read(void* data, std::size_t bytes, std::uint64_t offset) const override {
    return offset < bytes_.size() ? bytes_.copy(static_cast<char*>(data), bytes, offset) : 0;
  }
  [[nodiscard]] bool is_cached(std::uint64_t, std::size_t) const noexcept override { return true; }

 private:
  std::string_view bytes_;
};

class FolderWithEmbedded final : public Folder {
 public:
  FolderWithEmbedded(const Path& path, std::string embedded)
      : folder_(open_step(path)), embedded_(std::move(embedded)) {}

  [[nodiscard]] const Path& path() const noexcept override { return folder_->path(); }
  [[nodiscard]] bool is_in_place() const override { return folder_->is_in_place(); }
  [[nodiscard]] std::unique_ptr<RandomAccessFile> open(const std::string& name,
                                                       Io io) const override {
    return name.empty() ? std::make_unique<EmbeddedFile>(embedded_) : folder_->open(name, io);
  }

 private:
  std::unique_ptr<Folder> folder_;
  std::string embedded_;
};

Dims origin_of(const Checkpoint::Target& target) {
  return target.portion ? target.portion->origin : Dims(target.tensor.shape.size());
}

// Returns whether the piece has an element in the box at `origin`.
bool meets(const StoredPiece& piece, const Dims& origin, const Dims& shape) {
  for (std::size_t axis = 0; axis < origin.size(); ++axis) {
    if (piece.origin[axis] >= origin[axis] + shape[axis] ||
        origin[axis] >= piece.origin[axis] + piece.shape[axis]) {
      return false;
    }
  }
  return true;
}

// Returns whether the box has the element whose reader checks the piece's CRC. Multiples of the
// golden ratio spread those elements evenly, and so the work among the ranks.
bool checks_crc(const StoredPiece& piece, const Dims& origin, const Dims& shape) {
  StoredPiece element = piece;
  for (std::size_t axis = 0; axis < origin.size(); ++axis) {
    const double share =
        std::fmod(static_cast<double>(piece.offset * (axis + 1)) * std::numbers::phi, 1);
    element.origin[axis] +=
        static_cast<std::int64_t>(share * static_cast<double>(piece.shape[axis]));
    element.shape[axis] = 1;
  }
  return meets(element, origin, shape);
}

// Slices a tensor whose address is an offset in a file. `Tensor::slice` would take 0 for no
// address.
Tensor stored_slice(Tensor stored, std::size_t axis, std::int64_t begin, std::int64_t end) {
  stored.data = reinterpret_cast<void*>(reinterpret_cast<std::intptr_t>(stored.data) +
                                        (begin * stored.strides[axis]));
  stored.shape[axis] = end - begin;
  return stored;
}

// Locates a piece, and checks that it lies within its file.
PieceLocation location_of(const CheckpointSource& source, const StoredPiece& piece, DType dtype) {
  PieceLocation location = source.locate(piece);
  const FileRecord& file = source.manifest().files[piece.file];
  bool fits = location.strides.size() == piece.shape.size();
  __uint128_t end = __uint128_t{location.offset} + size_of(dtype);
  for (std::size_t axis = 0; fits && axis < piece.shape.size(); ++axis) {
    end += static_cast<__uint128_t>(piece.shape[axis] - 1) *
           static_cast<std::uint64_t>(location.strides[axis]);
    fits = location.strides[axis] >= 0 && end <= file.data_bytes;
  }
  const auto& crc = location.checksum;
  if (!fits || end > file.data_bytes ||
      (crc && __uint128_t{crc->offset} + crc->bytes > file.data_bytes)) {
    rethrow_with_path(source.path() / file.name, Error(Kind::damaged, "a tensor lies outside it"));
  }
  return location;
}

// Adds the items that copy `stored`, whose address is an offset in the file, to `dst`. An item's
// bytes must be in the file's order, so this sorts the axes by their stored strides, and makes an
// item for each index of an axis along which elements repeat.
void add_strided_items(std::size_t file, const Tensor& dst, const Tensor& stored,
                       std::int64_t repeats, std::vector<ReadItem>& items) {
  std::vector<std::size_t> axes(dst.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::erase_if(axes, [&](std::size_t axis) { return dst.shape[axis] == 1; });
  std::ranges::sort(axes, {}, [&](std::size_t axis) { return stored.strides[axis]; });
  Tensor to{dst.data, dst.dtype, {}, {}, dst.device};
  Tensor from{stored.data, stored.dtype};
  auto span = static_cast<std::int64_t>(size_of(stored.dtype));
  for (const std::size_t axis : axes) {
    const std::int64_t extent = dst.shape[axis];
    if (stored.strides[axis] < span) {
      if (extent > most_repeats / repeats) {
        fail(Kind::invalid, "a stored view repeats its elements over ", most_repeats,
             " times; load it with the tool that wrote it, and save a contiguous copy");
      }
      for (std::int64_t i = 0; i < extent; ++i) {
        add_strided_items(file, dst.slice(axis, i, i + 1), stored_slice(stored, axis, i, i + 1),
                          repeats * extent, items);
      }
      return;
    }
    span += (extent - 1) * stored.strides[axis];
    to.shape.insert(to.shape.begin(), extent);
    to.strides.insert(to.strides.begin(), dst.strides[axis]);
    from.strides.insert(from.strides.begin(), stored.strides[axis]);
  }
  from.shape = to.shape;
  items.emplace_back(file, to, std::move(from));
}

// Reads the chunks that a check still needs, and returns the ranges that fail it.
std::vector<CrcRange> finish_check(const ChecksummedFile& file, CrcCheck& check) {
  const std::vector<std::uint64_t> chunks = check.missing_chunks();
  const auto pool = std::make_shared<Pool>(crc_threads * Pool::charge(foreign_chunk_bytes));
  const std::size_t share = (chunks.size() / crc_threads) + 1;
  const auto read_from = [&](std::size_t first) {
    const Block block = pool->acquire(foreign_chunk_bytes);
    for (std::size_t i = first; i < std::min(first + share, chunks.size()); ++i) {
      const std::uint64_t end = std::min(chunks[i] + foreign_chunk_bytes, file.record().data_bytes);
      file.read(chunks[i], end, block->data(), Io::buffered);
      check.take(chunks[i], end, block->data());
    }
  };
  std::vector<Stream> streams;
  while (streams.size() * share < chunks.size())
    streams.emplace_back(Device(), 0, "checkpoint check");
  std::vector<Task> tasks;
  tasks.reserve(streams.size());
  for (std::size_t i = 0; i < streams.size(); ++i)
    tasks.push_back(submit(streams[i], {.run = [&, i] { read_from(i * share); }}));
  for (const Task& task : tasks) task.settle();
  for (const Task& task : tasks) task.wait();
  return check.mismatches();
}

[[noreturn]] void fail_crc(const Path& file, const CrcRange& range) {
  const auto why =
      text("the ", range.bytes, " bytes from offset ", range.offset, " do not match their CRC-32");
  rethrow_with_path(file, Error(Kind::damaged, why));
}

// One call of `read_foreign`.
class ForeignRead {
 public:
  ForeignRead(CheckpointSource& source, std::span<const Stream> streams,
              std::optional<std::size_t> memory_budget)
      : source_(source), streams_(streams), memory_budget_(memory_budget) {}

  // Locates the pieces of a target. This comes before any read, since a chunk counts only for the
  // ranges that are expected when it is first read.
  void prepare(const Checkpoint::Target& target) {
    const TensorRecord& record = source_.metadata().tensor(target.id);
    const Dims origin = origin_of(target);
    for (const StoredPiece& piece : record.pieces) {
      if (!meets(piece, origin, target.tensor.shape)) continue;
      const auto& range = locations_.try_emplace(&piece, location_of(source_, piece, record.dtype))
                              .first->second.checksum;
      if (range && checks_crc(piece, origin, target.tensor.shape))
        checks_.try_emplace(piece.file, source_.manifest().files[piece.file])
            .first->second.expect(*range);
    }
  }

  // Fills targets that lie within prepared ones.
  void read(std::span<const Checkpoint::Target> targets) {
    ItemsByFile by_file;
    std::vector<ReadItem> items;
    std::vector<CastTarget> casts;
    for (const Checkpoint::Target& target : targets) {
      if (target.tensor.bytes() == 0) continue;
      const TensorRecord& record = source_.metadata().tensor(target.id);
      const Dims origin = origin_of(target);
      for (const StoredPiece& piece : record.pieces) {
        if (meets(piece, origin, target.tensor.shape))
          add_items(piece, record.dtype, target.tensor, origin, items);
      }
      if (!take_items(items, by_file)) casts.push_back({&target, record.dtype});
    }
    for (auto next = by_file.begin(); next != by_file.end();) {
      std::vector<std::shared_ptr<ChecksummedFile>> files;
      std::vector<ReadRequest> requests;
      for (; files.size() < CheckpointSource::max_open_files && next != by_file.end(); ++next) {
        ChecksummedFile& file = *files.emplace_back(source_.open(next->first));
        file.check_size_and_header();
        const auto check = checks_.find(next->first);
        file.check_with(check == checks_.end() ? nullptr : &check->second);
        for (const ReadItem& item : next->second) requests.push_back({&file, &item});
      }
      read_into_place(requests, streams_, memory_budget_);
    }
    read_and_cast(casts, [this](std::span<const Checkpoint::Target> slabs) { read(slabs); });
  }

  void finish() {
    for (auto& [index, check] : checks_) {
      const auto file = source_.open(index);
      const std::vector<CrcRange> failed = finish_check(*file, check);
      if (!failed.empty()) fail_crc(source_.path() / file->record().name, failed.front());
    }
  }

 private:
  void add_items(const StoredPiece& piece, DType dtype, Tensor dst, const Dims& origin,
                 std::vector<ReadItem>& items) const {
    const PieceLocation& location = locations_.at(&piece);
    Tensor stored{reinterpret_cast<void*>(location.offset), dtype, piece.shape, location.strides};
    for (std::size_t axis = 0; axis < origin.size(); ++axis) {
      const std::int64_t begin = std::max(piece.origin[axis], origin[axis]);
      const std::int64_t end =
          std::min(piece.origin[axis] + piece.shape[axis], origin[axis] + dst.shape[axis]);
      dst = dst.slice(axis, begin - origin[axis], end - origin[axis]);
      stored = stored_slice(stored, axis, begin - piece.origin[axis], end - piece.origin[axis]);
    }
    add_strided_items(piece.file, dst, stored, 1, items);
  }

  CheckpointSource& source_;
  std::span<const Stream> streams_;
  std::optional<std::size_t> memory_budget_;
  std::map<const StoredPiece*, PieceLocation> locations_;
  std::map<std::size_t, CrcCheck> checks_;  // by file
};

}  // namespace

std::unique_ptr<CheckpointSource> foreign_source(const Path& folder, Manifest manifest,
                                                 std::string embedded, PieceLocator locator) {
  for (FileRecord& file : manifest.files) file.chunk_bytes = foreign_chunk_bytes;
  for (const EntryRecord& entry : manifest.entries) {
    for (const TensorRecord& tensor : entry.tensors) {
      const auto is_inside = [&](const StoredPiece& piece) {
        return piece.file < manifest.files.size() && std::ranges::count(piece.shape, 0) == 0 &&
               Portion{tensor.shape, piece.origin}.holds(piece.shape);
      };
      if (!std::ranges::all_of(tensor.pieces, is_inside) || !is_covered(tensor)) {
        fail(Kind::damaged, folder.native(), " is damaged: the stored parts of ", entry.name, ".",
             tensor.name, " do not cover it exactly");
      }
    }
  }
  return std::make_unique<CheckpointSource>(
      std::make_unique<FolderWithEmbedded>(folder, std::move(embedded)), std::move(manifest),
      std::move(locator));
}

void read_foreign(CheckpointSource& source, std::span<const Checkpoint::Target> targets,
                  std::span<const Stream> streams, std::optional<std::size_t> memory_budget) {
  ForeignRead read(source, streams, memory_budget);
  for (const Checkpoint::Target& target : targets) {
    if (target.tensor.bytes() > 0) read.prepare(target);
  }
  read.read(targets);
  read.finish();
}

bool have_equal_crcs(CheckpointSource& source, const Checkpoint::Target& target,
                     std::size_t other_id) {
  if (!source.is_foreign()) return false;
  const TensorRecord& ours = source.metadata().tensor(target.id);
  const TensorRecord& theirs = source.metadata().tensor(other_id);
  const Dims origin = origin_of(target);
  const auto are_equal = [&](const StoredPiece& first, const StoredPiece& second) {
    if (first.origin != second.origin || first.shape != second.shape) return false;
    if (!meets(first, origin, target.tensor.shape)) return true;
    const PieceLocation a = location_of(source, first, ours.dtype);
    const PieceLocation b = location_of(source, second, theirs.dtype);
    return a.checksum && b.checksum && a.checksum->crc == b.checksum->crc &&
           a.checksum->bytes == b.checksum->bytes && a.strides == b.strides &&
           a.offset - a.checksum->offset == b.offset - b.checksum->offset;
  };
  return ours.dtype == theirs.dtype && std::ranges::equal(ours.pieces, theirs.pieces, are_equal);
}

std::vector<FileError> verify_foreign(CheckpointSource& source,
                                      const std::function<void(std::uint64_t)>& advance) {
  struct Use {
    const EntryRecord* entry;
    const TensorRecord* tensor;
    const StoredPiece* piece;
    std::optional<CrcRange> range{};
    bool is_lost = false;
  };
  const Manifest& manifest = source.manifest();
  std::vector<std::vector<Use>> uses(manifest.files.size());
  for (const EntryRecord& entry : manifest.entries) {
    for (const TensorRecord& tensor : entry.tensors) {
      for (const StoredPiece& piece : tensor.pieces)
        uses[piece.file].push_back({&entry, &tensor, &piece});
    }
  }

  std::vector<FileError> errors;
  for (std::size_t i = 0; i < manifest.files.size(); ++i) {
    FileError error{manifest.files[i].name};
    const auto passes = [&](const auto& step) {
      try {
        step();
        return true;
      } catch (const Error& cause) {
        error.is_damage = error.is_damage || cause.kind() == Kind::damaged;
        if (error.problems.empty()) error.problems.emplace_back(cause.what());
        return false;
      }
    };
    CrcCheck check(manifest.files[i]);
    for (Use& use : uses[i]) {
      use.is_lost =
          !passes([&] { use.range = location_of(source, *use.piece, use.tensor->dtype).checksum; });
      if (use.range) check.expect(*use.range);
    }
    std::vector<CrcRange> failed;
    passes([&] {
      const auto file = source.open(i);
      file->check_size_and_header();
      failed = finish_check(*file, check);
      if (!failed.empty()) fail_crc(source.path() / error.file, failed.front());
    });
    for (const auto& [entry, tensor, piece, range, is_lost] : uses[i]) {
      if (is_lost ||
          (range && std::ranges::binary_search(failed, range->offset, {}, &CrcRange::offset)))
        error.tensors.emplace_back(entry->name, tensor->name);
    }
    advance(manifest.files[i].data_bytes);
    if (!error.problems.empty()) errors.push_back(std::move(error));
  }
  return errors;
}

}  // namespace headrace
