#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/json_text.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/summary.h"

namespace headrace {
namespace {

// Calls take(key) for each member of an object. That consumes the value and returns true, or
// returns false for a member that it does not know. Throws if a required member is absent.
template <typename Take>
void read_object(JsonReader& in, std::initializer_list<std::string_view> required,
                 const Take& take) {
  unsigned seen = 0;
  in.members([&](std::string_view key) {
    seen |= 1U << (std::ranges::find(required, key) - required.begin());
    if (!take(key)) in.skip();
  });
  for (const std::string_view key : required) {
    if ((seen & 1) == 0) fail(Kind::damaged, "a record lacks the member '", key, "'");
    seen >>= 1;
  }
}

template <typename Integer, std::size_t size>
std::array<Integer, size> read_tuple(JsonReader& in) {
  std::array<Integer, size> values{};
  std::size_t count = 0;
  in.items([&] { values.at(std::min(count++, size - 1)) = in.count<Integer>(); });
  if (count != size) fail(Kind::damaged, "a list has ", count, " numbers instead of ", size);
  return values;
}

Dims read_dims(JsonReader& in) {
  return in.list([](JsonReader& each) { return each.count<std::int64_t>(); });
}

RankRange read_rank_range(JsonReader& in) {
  if (in.peek() != '[') return {in.count<int>()};
  const auto [first, count, step] = read_tuple<int, 3>(in);
  return {first, count, step};
}

Repeat read_repeat(JsonReader& in) {
  const auto [axis, count, file_step] = read_tuple<std::int64_t, 3>(in);
  return {static_cast<std::size_t>(axis), count, static_cast<std::size_t>(file_step)};
}

// Appends the files of one record, which may stand for a series.
void read_files(JsonReader& in, std::vector<FileRecord>& files) {
  FileRecord file;
  std::vector<std::uint64_t> header_checksums;
  std::optional<std::array<int, 2>> numbers;
  read_object(in, {"name", "data_bytes", "chunk_bytes"}, [&](std::string_view key) {
    if (key == "name") {
      file.name = in.string();
    } else if (key == "numbers") {
      numbers = read_tuple<int, 2>(in);
    } else if (key == "header_bytes") {
      file.header_bytes = in.count<std::uint64_t>();
    } else if (key == "header_checksum") {
      header_checksums = from_hex(in.string());
    } else if (key == "data_bytes") {
      file.data_bytes = in.count<std::uint64_t>();
    } else if (key == "chunk_bytes") {
      file.chunk_bytes = in.count<std::uint64_t>();
    } else if (key == "checksums") {
      file.checksums = from_hex(in.string());
    } else if (key == "checksums_at") {
      file.checksums_at = in.count<std::uint64_t>();
    } else {
      return false;
    }
    return true;
  });
  if (file.header_bytes > 0) {
    if (header_checksums.size() != 1) fail(Kind::damaged, "a header does not have one checksum");
    file.header_checksum = header_checksums.front();
  }
  const auto [first, count] = numbers.value_or(std::array{0, 1});
  if (files.size() + static_cast<std::size_t>(count) > max_files)
    fail(Kind::damaged, "it has over ", max_files, " files");
  if (!numbers) return files.push_back(std::move(file));

  const std::string pattern = std::exchange(file.name, {});
  if (!file.checksums_at || !file.checksums.empty() || file.chunk_bytes == 0 || first > max_ranks ||
      !is_plain_file_name(pattern) || pattern.find("{}") == std::string::npos) {
    fail(Kind::damaged, "'", pattern.substr(0, 255), "' is not a valid series of files");
  }
  for (int i = 0; i < count; ++i) {
    files.emplace_back(file).name = numbered_name(pattern, first + i);
    *file.checksums_at += file.chunks() * sizeof(std::uint64_t);
  }
}

// A piece that is the whole tensor is left without an origin and a shape.
StoredPiece read_piece(JsonReader& in) {
  StoredPiece piece;
  read_object(in, {"file", "offset"}, [&](std::string_view key) {
    if (key == "file") {
      piece.file = in.count<std::size_t>();
    } else if (key == "offset") {
      piece.offset = in.count<std::uint64_t>();
    } else if (key == "origin" || key == "shape") {
      (key == "origin" ? piece.origin : piece.shape) = read_dims(in);
    } else if (key == "repeats") {
      piece.repeats = in.list(read_repeat);
    } else {
      return false;
    }
    return true;
  });
  return piece;
}

TensorRecord read_tensor(JsonReader& in) {
  TensorRecord tensor;
  std::optional<DType> dtype;
  read_object(in, {"name", "dtype", "shape", "pieces"}, [&](std::string_view key) {
    if (key == "name") {
      tensor.name = in.string();
    } else if (key == "dtype") {
      dtype = dtype_named(in.string());
    } else if (key == "shape") {
      tensor.shape = read_dims(in);
    } else if (key == "pieces") {
      tensor.pieces = in.list(read_piece);
    } else if (key == "ranks") {
      tensor.ranks = in.list(read_rank_range);
    } else if (key == "file_step") {
      tensor.file_step = in.count<std::size_t>();
    } else {
      return false;
    }
    return true;
  });
  if (!dtype || tensor.shape.size() > max_tensor_rank)
    fail(Kind::damaged, "tensor '", tensor.name, "' has an unknown dtype, or too many axes");
  tensor.dtype = *dtype;
  for (StoredPiece& piece : tensor.pieces) {
    if (!piece.shape.empty()) continue;
    piece.origin.assign(tensor.shape.size(), 0);
    piece.shape = tensor.shape;
  }
  return tensor;
}

TreeRecord read_tree(JsonReader& in) {
  TreeRecord tree;
  read_object(in, {}, [&](std::string_view key) {
    if (key == "tree") {
      tree.json = in.skip();
    } else if (key == "tree_at") {
      const auto [offset, bytes] = read_tuple<std::uint64_t, 2>(in);
      tree.json_at = {offset, bytes};
    } else if (key == "ranks") {
      tree.ranks = in.list(read_rank_range);
    } else {
      return false;
    }
    return true;
  });
  if (tree.json.empty() && !tree.json_at) fail(Kind::damaged, "a record lacks the member 'tree'");
  return tree;
}

EntryRecord read_entry(JsonReader& in) {
  EntryRecord entry;
  read_object(in, {"name", "trees", "tensors"}, [&](std::string_view key) {
    if (key == "name") {
      entry.name = in.string();
    } else if (key == "trees") {
      entry.trees = in.list(read_tree);
    } else if (key == "tensors") {
      entry.tensors = in.list(read_tensor);
    } else {
      return false;
    }
    return true;
  });
  return entry;
}

// This release knows none of the features that a later one may require of its readers.
void refuse_feature(JsonReader& in) {
  fail(Kind::invalid, "it requires the feature '", in.string().substr(0, 100),
       "', which is newer than this version of headrace; upgrade headrace");
}

Manifest read_records(std::string_view content, bool with_entries) {
  Manifest manifest{parse_summary(content), {}, {}};
  if (manifest.summary.version > format_version) {
    fail(Kind::invalid, "it has format version ", manifest.summary.version,
         ", and this release reads up to ", format_version, "; upgrade headrace");
  }
  JsonReader in(content);
  read_object(in, {"files", "entries"}, [&](std::string_view key) {
    if (key == "requires") {
      in.items([&] { refuse_feature(in); });
    } else if (key == "files") {
      in.items([&] { read_files(in, manifest.files); });
    } else if (key == "metadata_file") {
      manifest.metadata_file = in.count<std::size_t>();
    } else if (key == "entries" && with_entries) {
      manifest.entries = in.list(read_entry);
    } else {
      return false;
    }
    return true;
  });
  in.finish();
  validate(manifest);
  return manifest;
}

}  // namespace

Manifest parse_manifest(std::string_view content) { return read_records(content, true); }

Manifest parse_files(std::string_view content) { return read_records(content, false); }

void check_tree(std::string_view json, const std::string& entry, Error::Kind kind) try {
  JsonReader in(json, kind, tree_depth);
  in.skip();
  in.finish();
} catch (const Error& error) {
  fail(kind, "the tree of '", entry, "' is not JSON that a manifest can hold: ", error.what());
}

}  // namespace headrace
