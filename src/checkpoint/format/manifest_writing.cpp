#include <algorithm>
#include <span>

#include "base/errors.h"
#include "checkpoint/format/json_text.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/summary.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

// Appends a list, with `lead` before each item.
template <typename Item, typename Append>
void append_list(std::string& out, const std::vector<Item>& items, std::string_view lead,
                 const Append& append) {
  out += '[';
  for (const Item& item : items) {
    if (&item != items.data()) out += ',';
    append(out += lead, item);
  }
  out += ']';
}

template <typename... Integers>
void append_tuple(std::string& out, Integers... values) {
  append_json_numbers(out, std::array{static_cast<std::int64_t>(values)...});
}

void append_ranks(std::string& out, const Ranks& ranks) {
  append_list(out, ranks, "", [](std::string& to, const RankRange& range) {
    range.count == 1 ? append_json_number(to, range.first)
                     : append_tuple(to, range.first, range.count, range.step);
  });
}

// Files whose records differ only by a number in the name, and whose checksums lie end to end.
struct FileSeries {
  const FileRecord* first;
  std::size_t count = 1;
  std::string pattern{};  // The name, with "{}" for the number. It is empty if there is none.
  int number = 0;

  explicit FileSeries(const FileRecord& file) : first(&file) {
    const std::string& name = file.name;
    const std::size_t begin = name.find_first_of("0123456789");
    if (!file.checksums_at || begin == std::string::npos || name.find('{') != std::string::npos)
      return;
    const char* const end = name.data() + name.size();
    const char* const stop = std::from_chars(name.data() + begin, end, number).ptr;
    pattern = name.substr(0, begin).append("{}").append(stop, end);
    if (number > max_ranks || numbered_name(pattern, number) != name) pattern.clear();
  }

  [[nodiscard]] bool continues_with(const FileRecord& file) const {
    const auto form = [](const FileRecord& each) {
      return std::tie(each.header_bytes, each.header_checksum, each.data_bytes, each.chunk_bytes);
    };
    return !pattern.empty() && form(file) == form(*first) &&
           file.checksums_at ==
               first->checksums_at.value_or(0) + (count * file.chunks() * sizeof(std::uint64_t)) &&
           file.name == numbered_name(pattern, number + static_cast<int>(count));
  }
};

std::vector<FileSeries> series_in(const std::vector<FileRecord>& files) {
  std::vector<FileSeries> all;
  for (const FileRecord& file : files) {
    if (!all.empty() && all.back().continues_with(file)) {
      ++all.back().count;
    } else {
      all.emplace_back(file);
    }
  }
  return all;
}

void append_files(std::string& out, const FileSeries& series) {
  const FileRecord& file = *series.first;
  append_json_string(out += R"({"name":)", series.count > 1 ? series.pattern : file.name);
  if (series.count > 1) append_tuple(out += R"(,"numbers":)", series.number, series.count);
  if (file.header_bytes > 0) {
    append_json_number(out += R"(,"header_bytes":)", file.header_bytes);
    append_json_string(out += R"(,"header_checksum":)", to_hex({&file.header_checksum, 1}));
  }
  append_json_number(out += R"(,"data_bytes":)", file.data_bytes);
  append_json_number(out += R"(,"chunk_bytes":)", file.chunk_bytes);
  if (file.checksums_at) {
    append_json_number(out += R"(,"checksums_at":)", *file.checksums_at);
  } else {
    append_json_string(out += R"(,"checksums":)", to_hex(file.checksums));
  }
  out += '}';
}

void append_piece(std::string& out, const StoredPiece& piece, const Dims& whole) {
  append_json_number(out += R"({"file":)", piece.file);
  append_json_number(out += R"(,"offset":)", piece.offset);
  if (piece.shape != whole) {
    append_json_numbers(out += R"(,"origin":)", piece.origin);
    append_json_numbers(out += R"(,"shape":)", piece.shape);
  }
  if (!piece.repeats.empty()) {
    append_list(out += R"(,"repeats":)", piece.repeats, "", [](std::string& to, Repeat repeat) {
      append_tuple(to, repeat.axis, repeat.count, repeat.file_step);
    });
  }
  out += '}';
}

void append_tensor(std::string& out, const TensorRecord& tensor) {
  append_json_string(out += R"({"name":)", tensor.name);
  append_json_string(out += R"(,"dtype":)", name_of(tensor.dtype));
  append_json_numbers(out += R"(,"shape":)", tensor.shape);
  if (!tensor.ranks.empty()) append_ranks(out += R"(,"ranks":)", tensor.ranks);
  if (tensor.file_step != 0) append_json_number(out += R"(,"file_step":)", tensor.file_step);
  append_list(
      out += R"(,"pieces":)", tensor.pieces, "",
      [&](std::string& to, const StoredPiece& each) { append_piece(to, each, tensor.shape); });
  out += '}';
}

void append_tree(std::string& out, const TreeRecord& tree, const std::string& entry) {
  if (tree.json_at) {
    append_tuple(out += R"({"tree_at":)", tree.json_at->offset, tree.json_at->bytes);
  } else {
    check_tree(tree.json, entry, Kind::invalid);
    out.append(R"({"tree":)") += tree.json;
  }
  if (!tree.ranks.empty()) append_ranks(out += R"(,"ranks":)", tree.ranks);
  out += '}';
}

void append_entry(std::string& out, const EntryRecord& entry) {
  append_json_string(out += R"({"name":)", entry.name);
  append_list(out += R"(,"trees":)", entry.trees, "\n",
              [&](std::string& to, const TreeRecord& each) { append_tree(to, each, entry.name); });
  append_list(out += R"(,"tensors":)", entry.tensors, "\n", append_tensor);
  out += '}';
}

// Returns about the size of the text, so that it is seldom moved as it grows.
std::size_t estimated_bytes(const Manifest& manifest) {
  constexpr std::size_t per_record = 128;
  std::size_t bytes = 0;
  for (const FileRecord& file : manifest.files)
    bytes += (2 * per_record) + (file.checksums.size() * checksum_digits);
  for (const EntryRecord& entry : manifest.entries) {
    bytes += per_record;
    for (const TreeRecord& tree : entry.trees) bytes += per_record + tree.json.size();
    for (const TensorRecord& tensor : entry.tensors)
      bytes += tensor.name.size() + (tensor.pieces.size() * per_record);
  }
  return bytes;
}

}  // namespace

std::string numbered_name(std::string pattern, int number) {
  return pattern.replace(pattern.find("{}"), 2, std::to_string(number));
}

FileRecord record_of(std::string name, std::string_view content, std::size_t header_bytes,
                     std::size_t chunk_bytes) {
  const auto checksum = [&](std::size_t at, std::size_t bytes) {
    return simd::kernels().checksum(content.data() + at, std::min(bytes, content.size() - at));
  };
  FileRecord record{std::move(name), header_bytes, header_bytes > 0 ? checksum(0, header_bytes) : 0,
                    content.size() - header_bytes, chunk_bytes};
  for (std::size_t at = header_bytes; at < content.size(); at += chunk_bytes)
    record.checksums.push_back(checksum(at, chunk_bytes));
  return record;
}

std::string to_text(const Manifest& manifest) {
  if (manifest.summary.ranks > max_ranks || manifest.files.size() > max_files)
    fail(Kind::invalid, "a checkpoint has at most ", max_ranks, " ranks and ", max_files, " files");
  std::string out = summary_text(manifest.summary);
  out.reserve(out.size() + estimated_bytes(manifest));
  append_list(out += ",\n\"files\":", series_in(manifest.files), "\n", append_files);
  if (manifest.metadata_file)
    append_json_number(out += ",\n\"metadata_file\":", *manifest.metadata_file);
  append_list(out += ",\n\"entries\":", manifest.entries, "\n", append_entry);
  out += "}\n";
  if (out.size() > max_manifest_bytes) {
    fail(Kind::invalid, "the manifest would be larger than ", max_manifest_bytes,
         " bytes; keep bulk data in tensors or arrays");
  }
  seal(out);
  return out;
}

}  // namespace headrace
