#include "checkpoint/format/safetensors.h"

#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/errors.h"
#include "checkpoint/format/json_text.h"
#include "memory/pages.h"
#include "storage/storage.h"

namespace headrace {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::size_t length_bytes = sizeof(std::uint64_t);
// Some loaders refuse a file without `format`.
constexpr std::string_view opening = R"({"__metadata__":{"format":"pt","writer":"headrace")";
constexpr std::string_view exported_opening = R"({"__metadata__":{"format":"pt")";

// The format lacks these dtypes, so the header describes them by their components.
std::pair<std::string_view, Dims> as_stored(DType dtype, Dims shape) {
  if (dtype == DType::c32 || dtype == DType::c128) {
    shape.push_back(2);
    return {dtype == DType::c32 ? "F16" : "F64", std::move(shape)};
  }
  if (dtype == DType::f4x2) {
    if (shape.empty()) shape.push_back(1);
    shape.back() *= 2;
    return {"F4", std::move(shape)};
  }
  return {name_of(dtype), std::move(shape)};
}

}  // namespace

bool SafetensorsHeader::is_ours(std::string_view start) {
  return start.size() > length_bytes && start.substr(length_bytes).starts_with(opening);
}

SafetensorsHeader::SafetensorsHeader(Use use, std::string_view metadata)
    : bytes_(length_bytes, '\0') {
  bytes_ += use == Use::exported ? exported_opening : opening;
  bytes_.append(metadata) += '}';
}

void SafetensorsHeader::add(const std::string& key, const Tensor& tensor) {
  const auto [dtype, shape] = as_stored(tensor.dtype, tensor.shape);
  const std::size_t begin = std::exchange(offset_, offset_ + tensor.bytes());
  append_json_string(bytes_ += ',', key);
  bytes_.append(R"(:{"dtype":")").append(dtype) += R"(","shape":)";
  append_json_numbers(bytes_, shape);
  append_json_number(bytes_ += R"(,"data_offsets":[)", begin);
  append_json_number(bytes_ += ',', offset_);
  bytes_ += "]}";
}

std::string SafetensorsHeader::finish() && {
  bytes_ += '}';
  bytes_.resize(round_up(bytes_.size(), io_alignment), ' ');
  if (bytes_.size() > max_header_bytes) {
    fail(Kind::invalid, "too many tensors for one safetensors file, whose header may take ",
         max_header_bytes, " bytes; spread them over several entries");
  }
  const std::uint64_t length = bytes_.size() - length_bytes;
  std::memcpy(bytes_.data(), &length, length_bytes);
  return std::move(bytes_);
}

}  // namespace headrace
