#include "checkpoint/format/summary.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/json_text.h"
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

template <typename Work>
auto with_json_errors_as(Kind kind, const Work& work) {
  try {
    return work();
  } catch (const Json::exception& error) {
    fail(kind, std::string_view(error.what()).substr(0, 300));
  }
}

}  // namespace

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

std::string summary_text(const StepMetadata& summary) {
  const std::string members =
      with_json_errors_as(Kind::invalid, [&] { return write(summary).dump(); }).substr(1);
  std::string out = text(manifest_prefix, std::string(checksum_digits, '0'), "\",", members);
  if (out.size() > max_summary_bytes) fail(Kind::invalid, "the metrics take more than 1 MiB");
  return out;
}

void seal(std::string& manifest) {
  const std::uint64_t checksum = checksum_of(manifest);
  manifest.replace(manifest_prefix.size(), checksum_digits, to_hex({&checksum, 1}));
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
    JsonReader(line).skip();  // This limits the depth, before any recursive code sees the text.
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

}  // namespace headrace
