#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "headrace/tensor.h"

namespace headrace {

// This starts the name of a tensor that holds a long value of a tree, such as bytes.
inline constexpr std::string_view data_prefix = "#data:";

inline constexpr std::string_view safetensors_suffix = ".safetensors";
// The format's limit on the JSON, plus the eight bytes of its length.
inline constexpr std::size_t max_header_bytes = 100'000'000 + 8;
// The one key that a tensor cannot have.
inline constexpr std::string_view metadata_key = "__metadata__";

// Builds the header of a safetensors file. The library never parses one, because the manifest gives
// every offset.
class SafetensorsHeader {
 public:
  // `is_ours` needs this many bytes from the start of a file.
  static constexpr std::size_t probe_bytes = 128;
  static bool is_ours(std::string_view start);

  // An exported file does not name headrace as its writer, so that its folder is not taken for a
  // checkpoint.
  enum class Use : std::uint8_t { checkpoint, exported };
  // `metadata` is JSON text for more members of `__metadata__`, each after a comma.
  explicit SafetensorsHeader(Use use = Use::checkpoint, std::string_view metadata = {});

  // Tensors lie end to end, in the order in which they are added.
  void add(const std::string& key, const Tensor& tensor);
  // Returns the length and the JSON, padded with spaces so that the data is aligned for direct I/O.
  std::string finish() &&;

 private:
  std::string bytes_;
  std::size_t offset_ = 0;
};

}  // namespace headrace
