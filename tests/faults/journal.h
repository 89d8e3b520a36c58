// The changes that were made to a folder, in order, and what a power cut could leave of them.
//
// A file's bytes and size are safe once that file has been synced. A change of names is safe once a
// folder that it changes has been, and a rename is atomic. Each other change may be lost by itself.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "faults/interpose.h"

namespace headrace::test {

class Journal {
 public:
  // It is empty and safe.
  explicit Journal(std::filesystem::path top) : top_(std::move(top)) {}

  void note(const Call& call);
  [[nodiscard]] std::size_t size() const noexcept { return changes_.size(); }

  // Fills `folder` as it would be after the first `count` changes. `survives` is asked about each
  // of those that is not yet safe.
  void replay(std::size_t count, const std::function<bool()>& survives,
              const std::filesystem::path& folder) const;

 private:
  using Inode = std::size_t;
  static constexpr Inode none = -1UL;

  struct Link {
    Inode folder;
    std::string name;
    Inode to;  // or none, which removes it
  };
  struct Change {
    Inode owner;  // whose sync makes it safe
    bool is_sync = false;
    std::vector<Link> links{};  // all or none of them
    bool resizes = false;
    std::size_t offset = 0;
    std::string data{};
  };
  struct Node {
    bool is_folder = false;
    std::string link_target{};
    std::map<std::string, Inode> names{};
    std::string bytes{};
  };
  using Nodes = std::vector<Node>;

  [[nodiscard]] Inode find(const std::filesystem::path& path) const;
  [[nodiscard]] Link link(const std::filesystem::path& path, Inode to) const;
  void add(Change change);
  static void apply(const Change& change, Nodes& nodes);
  static void write_out(const Nodes& nodes, Inode inode, const std::filesystem::path& path);

  std::filesystem::path top_;
  Nodes now_{{.is_folder = true}};
  std::vector<Change> changes_;
};

}  // namespace headrace::test
