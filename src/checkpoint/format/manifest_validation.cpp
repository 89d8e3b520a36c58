#include <algorithm>
#include <climits>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/safetensors.h"
#include "storage/storage.h"

namespace headrace {
namespace {

constexpr std::uint64_t max_file_bytes = std::uint64_t{1} << 60;
// The cost of the coverage check doubles with each axis along which a piece ends early.
constexpr std::size_t max_cut_axes = 8;

struct Extent {
  std::size_t file;
  std::uint64_t begin;
  std::uint64_t end;

  friend auto operator<=>(const Extent&, const Extent&) = default;
};

// Returns the size in bytes, or nothing if that or a stride would overflow.
std::optional<std::uint64_t> bytes_of(DType dtype, const Dims& shape) {
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) return {};
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

void validate_file(const FileRecord& file) {
  if (!is_plain_file_name(file.name) || file.name == manifest_name) {
    fail(Kind::damaged, "'", file.name.substr(0, NAME_MAX), "' is not a plain file name");
  }
  const std::uint64_t chunk = file.chunk_bytes;
  if (file.header_bytes > max_header_bytes || file.data_bytes > max_file_bytes || chunk == 0 ||
      chunk % io_alignment != 0 || chunk > max_chunk_bytes ||
      file.checksums.size() != (file.data_bytes + chunk - 1) / chunk) {
    fail(Kind::damaged, "the sizes and checksums of '", file.name, "' do not agree");
  }
}

// Give a box the weight +1 at its origin, and flip the sign at each far face. Prefix sums of those
// corners along every axis give back the box. So the pieces cover each element exactly once if all
// their corners cancel except the origin of the whole tensor.
bool tiles_exactly(const TensorRecord& tensor) {
  std::map<Dims, std::int64_t> weights;
  for (const StoredPiece& piece : tensor.pieces) {
    std::vector<std::pair<Dims, int>> corners{{piece.origin, 1}};
    for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      if (piece.origin[axis] + piece.shape[axis] == tensor.shape[axis]) continue;
      if (corners.size() >> max_cut_axes != 0) return false;
      for (std::size_t i = corners.size(); i-- > 0;) {
        auto [corner, sign] = corners[i];
        corner[axis] += piece.shape[axis];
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

void validate_tensor(const TensorRecord& tensor, const std::vector<FileRecord>& files,
                     std::map<Extent, const TensorRecord*>& extents) {
  const auto refuse = [&](const char* why) {
    fail(Kind::damaged, "tensor '", tensor.name, "' ", why);
  };
  const auto total = bytes_of(tensor.dtype, tensor.shape);
  if (!total) refuse("has an impossible size");

  const std::size_t rank = tensor.shape.size();
  for (const StoredPiece& piece : tensor.pieces) {
    bool inside = piece.origin.size() == rank && piece.shape.size() == rank;
    for (std::size_t axis = 0; inside && axis < rank; ++axis) {
      inside =
          piece.shape[axis] > 0 && piece.origin[axis] <= tensor.shape[axis] - piece.shape[axis];
    }
    if (!inside) refuse("has a piece that is empty, or outside it");
    const std::uint64_t bytes = bytes_of(tensor.dtype, piece.shape).value_or(UINT64_MAX);
    if (piece.file >= files.size() || bytes > files[piece.file].data_bytes ||
        piece.offset > files[piece.file].data_bytes - bytes) {
      refuse("has a piece outside its file");
    }
    extents.try_emplace({piece.file, piece.offset, piece.offset + bytes}, &tensor);
  }
  if (!is_covered(tensor)) refuse("is not covered exactly by its pieces");
}

// Checks that at most one record of each name applies to each rank.
class RankCoverage {
 public:
  RankCoverage(const EntryRecord& entry, int ranks) : entry_(entry), ranks_(ranks) {}

  void add(std::string_view name, const Ranks& ranks) {
    constexpr int everyone_else = -1;
    for (const int rank : ranks.empty() ? Ranks{everyone_else} : ranks) {
      if (rank >= ranks_ || !claimed_.emplace(name, rank).second) {
        fail(Kind::damaged, "entry '", entry_.name, "' repeats '", name,
             "', or names no such rank");
      }
    }
  }

 private:
  const EntryRecord& entry_;
  int ranks_;
  std::set<std::pair<std::string_view, int>> claimed_;
};

}  // namespace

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
  std::set<std::string_view> names;
  for (const FileRecord& file : manifest.files) {
    validate_file(file);
    if (!names.insert(file.name).second)
      fail(Kind::damaged, "file '", file.name, "' is listed twice");
  }

  names.clear();
  std::map<Extent, const TensorRecord*> extents;
  for (const EntryRecord& entry : manifest.entries) {
    if (!names.insert(entry.name).second)
      fail(Kind::damaged, "entry '", entry.name, "' is listed twice");
    RankCoverage trees(entry, manifest.summary.ranks);
    for (const TreeRecord& tree : entry.trees) trees.add("its tree", tree.ranks);
    RankCoverage tensors(entry, manifest.summary.ranks);
    for (const TensorRecord& tensor : entry.tensors) {
      tensors.add(tensor.name, tensor.ranks);
      validate_tensor(tensor, manifest.files, extents);
    }
  }

  Extent before{};
  for (const auto& [extent, tensor] : extents) {
    if (extent.file == before.file && extent.begin < before.end) {
      fail(Kind::damaged, "tensor '", tensor->name, "' overlaps another in its file");
    }
    before = extent;
  }
}

}  // namespace headrace
