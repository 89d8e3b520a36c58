// A run's head object. It names the writer, and holds the names that differ from the objects' keys.
// So one conditional put renames a folder, and only the writer that the head names can do that.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "storage/object/object_client.h"

namespace headrace {

inline constexpr const char* head_name = ".headrace/head";

// Returns whether this is the name of a run's private folder, or a path in it.
bool is_private_name(std::string_view name);
// Appends a name to a key. Either may be empty.
std::string join_key(std::string_view key, std::string_view name);
// Returns 16 random hexadecimal digits.
std::string random_token();

// Names and prefixes are relative to the run.
struct Head {
  struct Writer {
    std::string id;
    std::string host;
    std::string machine;  // The same for all processes that share their process ids.
    int pid = 0;
    std::string started;  // Tells the process from a later one with the same id.
  };
  // A folder or a link. A folder's objects cannot be seen under their own keys.
  struct Entry {
    std::string prefix{};
    std::string link{};
    // The folder has never left the private folder, so uploads to it may still be under way.
    bool is_draft = false;
    // A deleted draft stays, to hide such uploads. This numbers those drafts, from 1.
    std::int64_t deleted = 0;
  };

  // Parses the head that was found in the run with this URL. Throws if it is malformed.
  static Head parse(std::string_view content, const std::string& run);
  [[nodiscard]] std::string to_text() const;

  [[nodiscard]] const Entry* find(const std::string& name) const;
  // Returns whether some folder has this prefix.
  [[nodiscard]] bool claims(std::string_view prefix) const;
  // Gives `name` to a folder or a link.
  void set(const std::string& name, Entry entry);
  // Removes a name, and keeps its prefix from being used again.
  void retire(const std::string& name);
  // Like `retire`, but a draft stays until many later ones have been deleted.
  void remove(const std::string& name);

  std::string run;
  std::string nonce;  // It differs in every version.
  std::optional<Writer> writer;
  std::map<std::string, Entry> names;
  // The latest prefixes to have been deleted. A late request may still write or delete there.
  std::vector<std::string> retired;
  ObjectInfo info;  // This is not stored.
};

}  // namespace headrace
