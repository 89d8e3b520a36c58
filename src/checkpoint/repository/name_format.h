#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "headrace/directory_format.h"
#include "storage/storage.h"

namespace headrace {

// Where a store cannot exchange two names, a step's old folder waits under this suffix while the
// new one takes its place.
inline constexpr std::string_view replaced_suffix = ".replaced";
// Returns the name that a folder stands for while no folder has that name. It is the folder's own,
// unless the step was being replaced, or is a copy of an object store's: see `upload_infix`.
inline std::string_view name_stood_for(std::string_view name) {
  if (name.ends_with(replaced_suffix)) return name.substr(0, name.size() - replaced_suffix.size());
  return name.substr(0, name.find(upload_infix));
}
// A file in the private folder with the summary of the latest commit that abandoned others. It
// keeps them abandoned if that commit is later damaged or deleted.
inline constexpr const char* rollback_name = "rollback";
// The file that the stock Hugging Face Trainer writes last.
inline constexpr const char* trainer_state_name = "trainer_state.json";

// Returns the names that a directory of some format uses.
class NameFormat {
 public:
  explicit NameFormat(DirectoryFormat format = DirectoryFormat::steps)
      : is_hugging_face_(format == DirectoryFormat::hugging_face) {}

  [[nodiscard]] std::string folder_name(std::int64_t step) const {
    return std::string(prefix()) + std::to_string(step);
  }

  // Returns the step, for exactly the names that `folder_name` gives.
  [[nodiscard]] std::optional<std::int64_t> step_named(std::string_view name) const {
    std::int64_t step = -1;
    if (name.starts_with(prefix())) {
      std::ignore = std::from_chars(name.data() + prefix().size(), name.data() + name.size(), step);
    }
    return step >= 0 && folder_name(step) == name ? std::optional(step) : std::nullopt;
  }

  // The folder where the writer keeps its lock and its unfinished work. The Trainer pushes all of
  // its directory to the Hub, except for names that start with an underscore.
  [[nodiscard]] const char* private_folder() const {
    return is_hugging_face_ ? "_headrace" : ".headrace";
  }

  // Returns whether every folder with a step's name is a checkpoint, with all that is in it.
  [[nodiscard]] bool owns_whole_folders() const { return is_hugging_face_; }

 private:
  [[nodiscard]] std::string_view prefix() const {
    return is_hugging_face_ ? "checkpoint-" : "step-";
  }

  bool is_hugging_face_;
};

}  // namespace headrace
