#include <algorithm>
#include <climits>
#include <map>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/tiles.h"
#include "storage/storage.h"

namespace headrace {
namespace {

constexpr std::uint64_t max_file_bytes = std::uint64_t{1} << 60;
// The cost of the coverage check doubles with each axis along which a piece ends early.
constexpr std::size_t max_cut_axes = 8;

// Checking takes time and memory for each file of each different series.
constexpr std::size_t max_files_of_all_series = std::size_t{1} << 26;

// Returns the size in bytes, or nothing if that or a stride would overflow.
std::optional<std::uint64_t> bytes_of(DType dtype, const Dims& shape) {
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) return {};
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

void validate_range(const Manifest& manifest, MetadataRange range, const std::string& owner) {
  const std::uint64_t size =
      manifest.metadata_file ? manifest.files[*manifest.metadata_file].data_bytes : 0;
  if (!manifest.metadata_file || range.bytes > size || range.offset > size - range.bytes)
    fail(Kind::damaged, "'", owner, "' refers to bytes outside the metadata file");
}

void validate_file(const FileRecord& file, const Manifest& manifest) {
  if (!is_plain_file_name(file.name) || file.name == manifest_name) {
    fail(Kind::damaged, "'", file.name.substr(0, NAME_MAX), "' is not a plain file name");
  }
  const std::uint64_t chunk = file.chunk_bytes;
  if (file.header_bytes > max_header_bytes || file.data_bytes > max_file_bytes || chunk == 0 ||
      chunk % io_alignment != 0 || chunk > max_chunk_bytes ||
      file.checksums.size() != (file.checksums_at ? 0 : file.chunks())) {
    fail(Kind::damaged, "the sizes and checksums of '", file.name, "' do not agree");
  }
  if (file.checksums_at)
    validate_range(manifest, {*file.checksums_at, file.chunks() * sizeof(std::uint64_t)},
                   file.name);
}

// Give a box the weight +1 at its origin, and flip the sign at each far face. Prefix sums of those
// corners along every axis give back the box. So the pieces cover each element exactly once if all
// their corners cancel except the origin of the whole tensor.
bool tiles_exactly(const TensorRecord& tensor) {
  std::map<Dims, std::int64_t> weights;
  for (const StoredPiece& piece : tensor.pieces) {
    std::vector<std::pair<Dims, int>> corners{{piece.origin, 1}};
    const Dims shape = covered_shape(piece);
    for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (piece.origin[axis] + shape[axis] == tensor.shape[axis]) continue;
      if (corners.size() >> max_cut_axes != 0) return false;
      for (std::size_t i = corners.size(); i-- > 0;) {
        auto [corner, sign] = corners[i];
        corner[axis] += shape[axis];
        corners.emplace_back(std::move(corner), -sign);
      }
    }
    for (const auto& [corner, sign] : corners) {
      weights[corner] += sign;
      if (weights[corner] == 0) weights.erase(corner);
    }
  }
  return weights == decltype(weights){{Dims(tensor.shape.size()), 1}};
}

[[noreturn]] void refuse_tensor(const TensorRecord& tensor, const char* why) {
  fail(Kind::damaged, "tensor '", tensor.name, "' ", why);
}

// Checks that the pieces lie within their files, and do not overlap. A piece takes the same bytes
// in each file of a series. Files that belong to the same series have the same pieces, so only one
// of them is checked for overlaps.
class FileUse {
 public:
  explicit FileUse(const std::vector<FileRecord>& files)
      : files_(files), series_of_(files.size()) {}

  void add(const TensorRecord& tensor, const StoredPiece& piece, std::uint64_t bytes) {
    key_.assign({piece.file});
    for (const Repeat& repeat : piece.repeats)
      key_.insert(key_.end(), {static_cast<std::size_t>(repeat.count), repeat.file_step});
    if (tensor.file_step != 0) {
      key_.insert(key_.end(),
                  {static_cast<std::size_t>(tensor.ranks.front().count), tensor.file_step});
    }
    const auto [found, is_new] = numbers_.try_emplace(key_, series_.size());
    if (is_new) add_series(tensor);
    Series& series = series_[found->second];
    if (bytes > series.shortest || piece.offset > series.shortest - bytes)
      refuse_tensor(tensor, "has a piece outside its file");
    series.extents.push_back({piece.offset, piece.offset + bytes, &tensor});
  }

  void refuse_overlaps() const {
    const std::set<std::vector<std::uint32_t>> distinct(series_of_.begin(), series_of_.end());
    std::vector<Extent> extents;
    for (const std::vector<std::uint32_t>& numbers : distinct) {
      extents.clear();
      for (const std::uint32_t number : numbers)
        extents.insert(extents.end(), series_[number].extents.begin(),
                       series_[number].extents.end());
      std::ranges::sort(extents, {}, &Extent::begin);
      for (std::size_t i = 1; i < extents.size(); ++i) {
        const auto& [begin, end, tensor] = extents[i];
        const Extent& before = extents[i - 1];
        if (begin < before.end && (begin != before.begin || end != before.end))
          refuse_tensor(*tensor, "overlaps another in its file");
      }
    }
  }

 private:
  struct Extent {
    std::uint64_t begin;
    std::uint64_t end;
    const TensorRecord* tensor;
  };

  struct Series {
    std::uint64_t shortest = UINT64_MAX;  // The size of the data of its smallest file.
    std::vector<Extent> extents{};
  };

  void add_series(const TensorRecord& tensor) {
    if (key_.front() >= files_.size()) refuse_tensor(tensor, "has a piece outside its file");
    std::vector<std::size_t> members{key_.front()};
    for (std::size_t i = 1; i < key_.size(); i += 2) {
      const std::size_t count = key_[i];
      const std::size_t step = key_[i + 1];
      if (count > files_.size() / members.size() || step > files_.size() ||
          members.back() + ((count - 1) * step) >= files_.size()) {
        refuse_tensor(tensor, "has a piece outside its file");
      }
      for (std::size_t n = 0, first = members.size(); n < (count - 1) * first; ++n)
        members.push_back(members[n] + step);
    }
    all_members_ += members.size();
    if (all_members_ > max_files_of_all_series) refuse_tensor(tensor, "has too many tiles");

    const auto number = static_cast<std::uint32_t>(series_.size());
    Series& series = series_.emplace_back();
    for (const std::size_t file : members) {
      if (!series_of_[file].empty() && series_of_[file].back() == number)
        refuse_tensor(tensor, "overlaps itself in its file");
      series_of_[file].push_back(number);
      series.shortest = std::min(series.shortest, files_[file].data_bytes);
    }
  }

  const std::vector<FileRecord>& files_;
  // A series is known by its first file, followed by the count and the step of each repetition.
  std::vector<std::size_t> key_;
  std::map<std::vector<std::size_t>, std::size_t> numbers_;
  std::vector<Series> series_;
  std::vector<std::vector<std::uint32_t>> series_of_;  // For each file.
  std::size_t all_members_ = 0;
};

bool lies_within(const StoredPiece& piece, const Dims& whole) {
  if (piece.origin.size() != whole.size() || piece.shape.size() != whole.size()) return false;
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    if (piece.shape[axis] <= 0 || piece.origin[axis] > whole[axis] - piece.shape[axis])
      return false;
  }
  return std::ranges::all_of(piece.repeats, [&](const Repeat& repeat) {
    const std::size_t axis = repeat.axis;
    return axis < whole.size() && std::ranges::count(piece.repeats, axis, &Repeat::axis) == 1 &&
           repeat.count > 0 &&
           repeat.count <= (whole[axis] - piece.origin[axis]) / piece.shape[axis];
  });
}

void validate_tensor(const TensorRecord& tensor, FileUse& use) {
  if (!bytes_of(tensor.dtype, tensor.shape)) refuse_tensor(tensor, "has an impossible size");
  if (tensor.file_step != 0 && (tensor.ranks.size() != 1 || tensor.pieces.size() != 1))
    refuse_tensor(tensor, "has a file step, but not one range of ranks and one piece");
  for (const StoredPiece& piece : tensor.pieces) {
    if (!lies_within(piece, tensor.shape))
      refuse_tensor(tensor, "has a piece that is empty, or outside it");
    use.add(tensor, piece, bytes_of(tensor.dtype, piece.shape).value_or(UINT64_MAX));
  }
  if (!is_covered(tensor)) refuse_tensor(tensor, "is not covered exactly by its pieces");
}

// Checks that at most one record of each name applies to each rank.
class RankCoverage {
 public:
  explicit RankCoverage(int ranks) : claimed_by_(static_cast<std::size_t>(ranks)) {}

  template <typename Record, typename NameOf>
  void check(const EntryRecord& entry, const std::vector<Record>& records, const NameOf& name_of) {
    // Sorting by the hash brings equal names together, and seldom compares their text.
    std::vector<std::tuple<std::size_t, std::string_view, const Ranks*>> sorted;
    sorted.reserve(records.size());
    for (const Record& record : records) {
      const std::string_view name = name_of(record);
      sorted.emplace_back(std::hash<std::string_view>()(name), name, &record.ranks);
    }
    std::ranges::sort(sorted);
    for (std::size_t i = 0; i < sorted.size(); ++i) {
      const auto& [hash, name, ranks] = sorted[i];
      if (i == 0 || hash != std::get<0>(sorted[i - 1]) || name != std::get<1>(sorted[i - 1]))
        ++name_number_;
      if (!claim(*ranks))
        fail(Kind::damaged, "entry '", entry.name, "' repeats '", name, "', or names no such rank");
    }
  }

 private:
  bool claim(const Ranks& ranks) {
    const auto is_free = [this](std::size_t& claimant) {
      return std::exchange(claimant, name_number_) != name_number_;
    };
    for (const auto& [first, count, step] : ranks) {
      const std::int64_t last = first + (std::int64_t{count - 1} * step);
      if (count < 1 || step < 1 || last >= std::ssize(claimed_by_)) return false;
      for (std::int64_t rank = first; rank <= last; rank += step) {
        if (!is_free(claimed_by_[static_cast<std::size_t>(rank)])) return false;
      }
    }
    return !ranks.empty() || is_free(others_claimed_by_);
  }

  // These hold the number of the last name that had a record for the rank.
  std::vector<std::size_t> claimed_by_;
  std::size_t others_claimed_by_ = 0;
  std::size_t name_number_ = 0;
};

}  // namespace

std::optional<int> position_in(const Ranks& ranks, int rank) {
  int before = 0;
  for (const auto& [first, count, step] : ranks) {
    if (rank >= first && (rank - first) % step == 0 && (rank - first) / step < count)
      return before + ((rank - first) / step);
    before += count;
  }
  return std::nullopt;
}

bool is_covered(const TensorRecord& tensor) {
  const bool whole = tensor.pieces.size() == 1 && tensor.pieces.front().shape == tensor.shape;
  return whole || std::ranges::count(tensor.shape, 0) > 0 || tiles_exactly(tensor);
}

bool is_plain_file_name(std::string_view name) {
  return !name.empty() && name.size() <= NAME_MAX && name != "." && name != ".." &&
         name.find('/') == std::string_view::npos && name.find('\0') == std::string_view::npos;
}

void validate(const Manifest& manifest) {
  if (manifest.summary.version < 1 || manifest.summary.ranks < 1) {
    fail(Kind::damaged, "its version or its number of ranks is 0");
  }
  if (manifest.summary.ranks > max_ranks) fail(Kind::damaged, "it has over ", max_ranks, " ranks");
  if (const auto index = manifest.metadata_file;
      index && (*index >= manifest.files.size() || manifest.files[*index].checksums_at)) {
    fail(Kind::damaged, "its metadata file is not among its files, or has no checksums");
  }
  std::unordered_set<std::string_view> names(manifest.files.size());
  for (const FileRecord& file : manifest.files) {
    validate_file(file, manifest);
    if (!names.insert(file.name).second)
      fail(Kind::damaged, "file '", file.name, "' is listed twice");
  }

  names.clear();
  FileUse use(manifest.files);
  RankCoverage coverage(manifest.summary.ranks);
  for (const EntryRecord& entry : manifest.entries) {
    if (!names.insert(entry.name).second)
      fail(Kind::damaged, "entry '", entry.name, "' is listed twice");
    coverage.check(entry, entry.trees, [](const TreeRecord&) { return "its tree"; });
    coverage.check(entry, entry.tensors,
                   [](const TensorRecord& tensor) { return std::string_view(tensor.name); });
    for (const TreeRecord& tree : entry.trees) {
      if (tree.json_at) validate_range(manifest, *tree.json_at, entry.name);
    }
    for (const TensorRecord& tensor : entry.tensors) validate_tensor(tensor, use);
  }
  use.refuse_overlaps();
}

}  // namespace headrace
