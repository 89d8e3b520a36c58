#pragma once

#include <future>
#include <map>
#include <string>
#include <variant>

#include "storage/storage.h"

namespace headrace {

struct LateFile {
  // The bytes, or a local file that has them and stays until the save has ended.
  std::variant<std::string, Path> content;
  // Whether the manifest lists the file with its checksums. An unlisted one may be in a subfolder.
  bool is_listed = true;
};

// Files that rank 0 supplies after its call to `save` has returned. The tensors are written
// meanwhile, and the commit waits for the files.
class LateFiles {
 public:
  using ByName = std::map<std::string, LateFile>;

  explicit LateFiles(std::shared_future<ByName> supplied) : supplied_(std::move(supplied)) {}

  // Blocks until the files are supplied. Throws if the caller has failed to make them.
  [[nodiscard]] const ByName& get() const { return supplied_.get(); }

 private:
  std::shared_future<ByName> supplied_;
};

// Returns the file's bytes, which it reads if need be.
inline std::string bytes_of(const LateFile& file) {
  const Path* path = std::get_if<Path>(&file.content);
  if (path == nullptr) return std::get<std::string>(file.content);
  const auto source = storage_for(*path).open(*path);
  return source->read_start(source->size().value_or(0));
}

}  // namespace headrace
