#include "checkpoint/format/manifest.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "base/errors.h"
#include "simd/kernels.h"

namespace headrace {
namespace {

using Json = nlohmann::json;

constexpr std::size_t checked_from = manifest_prefix.size() + checksum_digits;
constexpr std::size_t max_summary_bytes = 1 << 20;
constexpr double infinity = std::numeric_limits<double>::infinity();

std::uint64_t checksum_of(std::string_view manifest) {
  return simd::kernels().checksum(manifest.data() + checked_from, manifest.size() - checked_from);
}

std::string to_hex(std::span<const std::uint64_t> checksums) {
  std::string digits;
  for (const std::uint64_t checksum : checksums) {
    for (int shift = 60; shift >= 0; shift -= 4)
      digits += "0123456789abcdef"[checksum >> shift & 15];
  }
  return digits;
}

std::vector<std::uint64_t> from_hex(std::string_view digits) {
  std::vector<std::uint64_t> checksums;
  for (; !digits.empty(); digits.remove_prefix(checksum_digits)) {
    const std::span<const char> one = digits.substr(0, checksum_digits);
    const char* stop =
        std::from_chars(one.data(), one.data() + one.size(), checksums.emplace_back(), 16).ptr;
    if (std::cmp_not_equal(stop - one.data(), checksum_digits)) {
      fail(Kind::damaged, "a checksum is not 16 hexadecimal digits");
    }
  }
  return checksums;
}

// Writing

Json write(double metric) {
  if (std::isnan(metric)) return "nan";
  if (std::isinf(metric)) return metric > 0 ? "inf" : "-inf";
  return metric;
}

Json write(const std::vector<CheckpointId>& ids) {
  Json out = Json::array();
  for (const auto& [sequence, step, branch] : ids) out.push_back({sequence, step, branch});
  return out;
}

Json write(const StepMetadata& summary) {
  Json metrics = Json::object();
  for (const auto& [name, value] : summary.metrics) metrics[name] = write(value);
  Json out{{"version", summary.version},
           {"step", summary.step},
           {"sequence", summary.sequence},
           {"ranks", summary.ranks},
           {"metrics", metrics},
           {"branch", summary.branch},
           {"continues", write(summary.continues)}};
  if (!summary.damaged.empty()) out["damaged"] = write(summary.damaged);
  if (!summary.stock.empty()) out["stock"] = write(summary.stock);
  if (!summary.nan.empty()) out["nan"] = summary.nan;
  return out;
}

Json write(const FileRecord& file) {
  Json out{{"name", file.name},
           {"data_bytes", file.data_bytes},
           {"chunk_bytes", file.chunk_bytes},
           {"checksums", to_hex(file.checksums)}};
  if (file.header_bytes > 0) {
    out["header_bytes"] = file.header_bytes;
    out["header_checksum"] = to_hex({&file.header_checksum, 1});
  }
  return out;
}

template <typename Integer>
void append(std::string& out, std::string_view key, const std::vector<Integer>& numbers) {
  out.append(key) += '[';
  for (const Integer& number : numbers)
    out.append(&number == numbers.data() ? "" : ",") += std::to_string(number);
  out += ']';
}

// A large job has millions of pieces. They hold only numbers, so they are written as text without
// building JSON objects.
std::string write(const TensorRecord& tensor) {
  std::string out = Json{{"name", tensor.name}, {"dtype", name_of(tensor.dtype)}}.dump();
  out.pop_back();
  append(out, R"(,"shape":)", tensor.shape);
  if (!tensor.ranks.empty()) append(out, R"(,"ranks":)", tensor.ranks);
  out += R"(,"pieces":[)";
  for (const StoredPiece& piece : tensor.pieces) {
    out.append(&piece == tensor.pieces.data() ? R"({"file":)" : R"(,{"file":)") +=
        std::to_string(piece.file);
    out.append(R"(,"offset":)") += std::to_string(piece.offset);
    if (piece.shape != tensor.shape) {
      append(out, R"(,"origin":)", piece.origin);
      append(out, R"(,"shape":)", piece.shape);
    }
    out += '}';
  }
  return out + "]}";
}

// Each record is serialized on its own line before the next is built, so a large manifest is never
// held as a tree of objects.
template <typename Record, typename ToText>
std::string lines(const std::vector<Record>& records, const ToText& to_text) {
  std::string out = "[";
  for (const Record& record : records) out += (out.size() == 1 ? "\n" : ",\n") + to_text(record);
  return out + "]";
}

// The JSON parser accepts a leading byte-order mark and stops at a null, but neither is valid in
// the middle of a manifest.
bool is_json_value(const std::string& json) {
  return !json.starts_with('\xEF') && json.find('\0') == std::string::npos && Json::accept(json);
}

std::string write(const EntryRecord& entry) {
  const auto tree = [&](const TreeRecord& each) {
    if (!is_json_value(each.json)) {
      fail(Kind::invalid, "the tree of '", entry.name, "' is not JSON");
    }
    const std::string ranks =
        each.ranks.empty() ? "" : R"("ranks":)" + Json(each.ranks).dump() + ",";
    return "{" + ranks + R"("tree":)" + each.json + "}";
  };
  return R"({"name":)" + Json(entry.name).dump() + R"(,"trees":)" + lines(entry.trees, tree) +
         R"(,"tensors":)" +
         lines(entry.tensors, [](const TensorRecord& each) { return write(each); }) + "}";
}

// Reading. The JSON library's conversions would round and wrap, so numbers go through `count`.

template <typename Integer>
Integer count(const Json& value) {
  if (!value.is_number_unsigned() || !std::in_range<Integer>(value.get<std::uint64_t>())) {
    fail(Kind::damaged, value.dump().substr(0, 40), " is not a size, index or count");
  }
  return value.get<Integer>();
}

template <typename Read>
auto read_each(const Json& array, const Read& read) {
  std::vector<decltype(read(array))> out;
  for (const Json& each : array.get_ref<const Json::array_t&>()) out.push_back(read(each));
  return out;
}

Dims read_dims(const Json& in) { return read_each(in, count<std::int64_t>); }

Ranks read_ranks(const Json& record) {
  return record.contains("ranks") ? read_each(record.at("ranks"), count<int>) : Ranks();
}

std::vector<CheckpointId> read_ids(const Json& summary, const char* member) {
  return read_each(summary.value(member, Json::array()), [](const Json& id) {
    return CheckpointId{count<std::int64_t>(id.at(0)), count<std::int64_t>(id.at(1)),
                        count<std::int64_t>(id.at(2))};
  });
}

double read_metric(const Json& in) {
  if (in == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (in == "inf") return infinity;
  return in == "-inf" ? -infinity : in.get<double>();
}

FileRecord read_file(const Json& in) {
  FileRecord file{.name = in.at("name"),
                  .data_bytes = count<std::uint64_t>(in.at("data_bytes")),
                  .chunk_bytes = count<std::uint64_t>(in.at("chunk_bytes")),
                  .checksums = from_hex(in.at("checksums").get_ref<const std::string&>())};
  if (in.contains("header_bytes")) {
    file.header_bytes = count<std::uint64_t>(in.at("header_bytes"));
    const auto checksums = from_hex(in.at("header_checksum").get_ref<const std::string&>());
    if (checksums.size() != 1) fail(Kind::damaged, "a header does not have one checksum");
    file.header_checksum = checksums.front();
  }
  return file;
}

TensorRecord read_tensor(const Json& in) {
  TensorRecord tensor{
      .name = in.at("name"), .shape = read_dims(in.at("shape")), .ranks = read_ranks(in)};
  const auto dtype = dtype_named(in.at("dtype").get_ref<const std::string&>());
  if (!dtype || tensor.shape.size() > max_tensor_rank) {
    fail(Kind::damaged, "tensor '", tensor.name, "' has an unknown dtype, or too many axes");
  }
  tensor.dtype = *dtype;
  tensor.pieces = read_each(in.at("pieces"), [&](const Json& piece) {
    const bool whole = !piece.contains("shape");
    return StoredPiece{count<std::size_t>(piece.at("file")),
                       count<std::uint64_t>(piece.at("offset")),
                       whole ? Dims(tensor.shape.size()) : read_dims(piece.at("origin")),
                       whole ? tensor.shape : read_dims(piece.at("shape"))};
  });
  return tensor;
}

EntryRecord read_entry(const Json& in) {
  const auto read_tree = [](const Json& tree) {
    return TreeRecord{tree.at("tree").dump(), read_ranks(tree)};
  };
  return {in.at("name"), read_each(in.at("trees"), read_tree),
          read_each(in.at("tensors"), read_tensor)};
}

template <typename Work>
auto with_json_errors_as(Kind kind, const Work& work) {
  try {
    return work();
  } catch (const Json::exception& error) {
    fail(kind, std::string_view(error.what()).substr(0, 300));
  }
}

// The depth is counted without parsing, so that text that is nested too deeply never reaches
// recursive code.
std::size_t nesting_depth(std::string_view json) {
  std::size_t depth = 0;
  std::size_t deepest = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < json.size(); ++i) {
    const char c = json[i];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++i;
    if (!quoted && (c == '[' || c == '{')) deepest = std::max(deepest, ++depth);
    if (!quoted && (c == ']' || c == '}') && depth > 0) --depth;
  }
  return deepest;
}

void refuse_deep(std::string_view json, Kind kind) {
  if (nesting_depth(json) > max_manifest_depth) {
    fail(kind, "the manifest is nested more than ", max_manifest_depth, " deep");
  }
}

}  // namespace

std::string to_text(const Manifest& manifest) {
  return with_json_errors_as(Kind::invalid, [&] {
    const std::string summary = write(manifest.summary).dump();
    std::string out =
        text(manifest_prefix, std::string(checksum_digits, '0'), "\",", summary.substr(1));
    if (out.size() > max_summary_bytes) fail(Kind::invalid, "the metrics take more than 1 MiB");
    out += ",\n\"files\":" +
           lines(manifest.files, [](const FileRecord& file) { return write(file).dump(); });
    out += ",\n\"entries\":" +
           lines(manifest.entries, [](const EntryRecord& entry) { return write(entry); }) + "}\n";
    if (out.size() > max_manifest_bytes) {
      fail(Kind::invalid, "the manifest would be larger than ", max_manifest_bytes,
           " bytes; keep bulk data in tensors or arrays");
    }
    refuse_deep(out, Kind::invalid);
    const std::uint64_t checksum = checksum_of(out);
    return out.replace(manifest_prefix.size(), checksum_digits, to_hex({&checksum, 1}));
  });
}

StepMetadata parse_summary(std::string_view content) {
  if (!content.starts_with(manifest_prefix) || content.size() < checked_from) {
    fail(Kind::damaged, "it does not start as a manifest does");
  }
  const std::uint64_t checksum = checksum_of(content);
  if (content.substr(manifest_prefix.size(), checksum_digits) != to_hex({&checksum, 1})) {
    fail(Kind::damaged, "it does not match its checksum");
  }
  return with_json_errors_as(Kind::damaged, [&] {
    // The first line holds the summary, between `{"headrace":` and a comma.
    std::string_view line = content.substr(0, std::min(content.find('\n'), max_summary_bytes + 1));
    line = line.substr(0, line.size() - 1).substr(line.find(':') + 1);
    refuse_deep(line, Kind::damaged);
    const Json in = Json::parse(line);
    StepMetadata summary{count<int>(in.at("version")),
                         count<std::int64_t>(in.at("step")),
                         count<std::int64_t>(in.at("sequence")),
                         count<int>(in.at("ranks")),
                         {},
                         in.contains("branch") ? count<std::int64_t>(in.at("branch")) : 0,
                         read_ids(in, "continues"),
                         read_ids(in, "damaged"),
                         in.value("nan", ""),
                         read_ids(in, "stock")};
    for (const auto& [name, value] : in.at("metrics").get_ref<const Json::object_t&>()) {
      summary.metrics[name] = read_metric(value);
    }
    return summary;
  });
}

Manifest parse_manifest(std::string_view content) {
  Manifest manifest{parse_summary(content), {}, {}};
  if (manifest.summary.version > format_version) {
    fail(Kind::invalid, "it has format version ", manifest.summary.version,
         ", and this release reads up to ", format_version, "; upgrade headrace");
  }
  refuse_deep(content, Kind::damaged);
  with_json_errors_as(Kind::damaged, [&] {
    const Json in = Json::parse(content);
    manifest.files = read_each(in.at("files"), read_file);
    manifest.entries = read_each(in.at("entries"), read_entry);
  });
  validate(manifest);
  return manifest;
}

}  // namespace headrace
