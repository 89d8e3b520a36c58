#include "headrace/checkpoint.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/tiles.h"
#include "checkpoint/repository/step_reading.h"
#include "checkpoint/restore/cast.h"
#include "checkpoint/restore/checkpoint_source.h"
#include "checkpoint/restore/foreign_source.h"
#include "checkpoint/restore/reader.h"
#include "transfer/overlap.h"

namespace headrace {

Checkpoint::Checkpoint(const std::filesystem::path& folder)
    : Checkpoint(std::make_unique<CheckpointSource>(folder)) {}

Checkpoint::Checkpoint(std::unique_ptr<CheckpointSource> source) : source_(std::move(source)) {
  if (source_->is_foreign()) return;
  // No entry refers to an attached file or to one without data, so no later read would check them.
  const std::vector<FileRecord>& files = source_->manifest().files;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if ((files[i].header_bytes == 0 || files[i].data_bytes == 0) && source_->can_read(i))
      source_->read_file(i, [](std::string_view) {});
  }
}

Checkpoint::~Checkpoint() = default;

std::int64_t Checkpoint::step() const noexcept { return source_->manifest().summary.step; }

int Checkpoint::ranks() const noexcept { return source_->manifest().summary.ranks; }

const Metrics& Checkpoint::metrics() const noexcept { return source_->manifest().summary.metrics; }

std::vector<std::string> Checkpoint::entry_names() const {
  return source_->metadata().entry_names();
}

int Checkpoint::first_rank_with(const std::string& name) const {
  return source_->metadata().first_rank_with(name);
}

// The caller allocates memory for these shapes. So that a small file cannot ask for any amount of
// it, the files must be as large as the manifest says, and only tied tensors may share bytes.
std::optional<Checkpoint::StoredEntry> Checkpoint::entry(const std::string& name, int rank,
                                                         bool compared) {
  auto entry = source_->metadata().entry(name, rank, compared);
  if (!entry) return entry;
  // The file and the offset of each tile, with the id of its tensor, and its index in that.
  std::vector<std::tuple<std::size_t, std::uint64_t, std::size_t, std::size_t>> places;
  places.reserve(entry->tensors.size());
  for (const StoredTensor& tensor : entry->tensors) {
    std::size_t index = 0;
    const auto add = [&](const StoredPiece& tile) {
      places.emplace_back(tile.file, tile.offset, tensor.id, index++);
    };
    // Where there are very many files, the first tile stands for its grid.
    for (const StoredPiece& piece : source_->metadata().tensor(tensor.id).pieces)
      source_->keeps_files_open() ? for_each_tile(piece, std::ref(add)) : add(piece);
  }
  std::ranges::sort(places);
  for (std::size_t i = 0; i < places.size(); ++i) {
    const auto& [file, offset, id, index] = places[i];
    if (i == 0 || file != std::get<0>(places[i - 1])) {
      if (source_->keeps_files_open()) source_->open(file)->check_size_and_header();
    } else if (offset == std::get<1>(places[i - 1]) && places[i] != places[i - 1]) {
      const auto why = text("tensor '", source_->metadata().tensor(id).name, "' of entry '", name,
                            "' overlaps another");
      rethrow_with_path(source_->path() / manifest_name, Error(Kind::damaged, why));
    }
  }
  return entry;
}

std::optional<std::string> Checkpoint::misfit(const Target& target) const {
  const TensorRecord& record = source_->metadata().tensor(target.id);
  const Tensor& tensor = target.tensor;
  tensor.validate();
  const Dims& shape = target.portion ? target.portion->whole : tensor.shape;
  const bool is_castable = shape == record.shape && can_cast(record.dtype, tensor.dtype);
  if ((tensor.dtype != record.dtype || shape != record.shape) && !(target.cast && is_castable)) {
    return text("is ", describe(tensor.dtype, shape), ", but was saved as ",
                describe(record.dtype, record.shape), is_castable ? "; pass cast=True" : "");
  }
  if (target.portion && tensor.bytes() > 0 && !target.portion->holds(tensor.shape))
    return text("has a shard that does not lie within its whole, ", describe(tensor.dtype, shape));
  if (overlaps_itself(tensor))
    return "cannot be filled, since its elements overlap each other; restore into a dense copy";
  return std::nullopt;
}

void Checkpoint::read(std::span<const Target> targets, std::span<const Stream> streams,
                      std::optional<std::size_t> memory_budget) {
  ItemsByFile by_file;
  std::vector<ReadItem> items;
  std::vector<CastTarget> casts;
  for (const Target& target : targets) {
    const TensorRecord& record = source_->metadata().tensor(target.id);
    if (const auto why = misfit(target)) fail(Kind::mismatch, "'", record.name, "' ", *why);
    if (target.tensor.bytes() == 0 || source_->is_foreign()) continue;
    const Dims origin = target.portion ? target.portion->origin : Dims(record.shape.size());
    const auto add = [&](const StoredPiece& tile) {
      if (auto item = ReadItem::of(tile, record.dtype, target.tensor, origin))
        items.push_back(std::move(*item));
    };
    for (const StoredPiece& piece : record.pieces)
      for_each_tile(piece, origin, target.tensor.shape, std::ref(add));
    if (!take_items(items, by_file)) casts.push_back({&target, record.dtype});
  }

  if (source_->is_foreign()) return read_foreign(*source_, targets, streams, memory_budget);

  source_->prefetch_files(by_file);
  const ChunkSet placed =
      source_->read_shared ? source_->read_shared(by_file, streams) : ChunkSet();
  for (auto next = by_file.begin(); next != by_file.end();) {
    std::vector<std::shared_ptr<ChecksummedFile>> files;
    std::vector<ReadRequest> requests;
    for (; files.size() < CheckpointSource::max_open_files && next != by_file.end(); ++next) {
      files.emplace_back(source_->open(next->first))->check_size_and_header();
      for (const ReadItem& item : next->second) requests.push_back({files.back().get(), &item});
    }
    read_into_place(requests, streams, memory_budget, placed);
  }
  read_and_cast(casts, [&](std::span<const Target> slabs) { read(slabs, streams, memory_budget); });
}

}  // namespace headrace
