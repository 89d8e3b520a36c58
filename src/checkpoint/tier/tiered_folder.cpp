#include "checkpoint/tier/tiered_folder.h"

#include <algorithm>
#include <cerrno>
#include <map>
#include <set>
#include <utility>

#include "checkpoint/repository/step_reading.h"

namespace headrace {
namespace {

class ReceivedFile final : public RandomAccessFile {
 public:
  explicit ReceivedFile(std::string content) : content_(std::move(content)) {}

  [[nodiscard]] std::optional<std::uint64_t> size() const override { return content_.size(); }
  std::size_t read(void* data, std::size_t bytes, std::uint64_t offset) const override {
    return offset < content_.size() ? content_.copy(static_cast<char*>(data), bytes, offset) : 0;
  }
  [[nodiscard]] bool is_cached(std::uint64_t /*offset*/,
                               std::size_t /*bytes*/) const noexcept override {
    return true;
  }

 private:
  std::string content_;
};

class TieredFolder final : public Folder {
 public:
  TieredFolder(const Path& directory, const Path& on_node, Path stored,
               std::vector<FileInMemory> received)
      : path_(stored.empty() ? directory : stored),
        stored_(std::move(stored)),
        received_(std::move(received)) {
    if (on_node.empty()) return;
    path_ = on_node;
    on_node_ = open_step(on_node);
    for (std::string& name : storage_for(on_node).list(on_node)) names_.insert(std::move(name));
  }

  [[nodiscard]] bool is_on_node(const std::string& name) const { return names_.contains(name); }

  [[nodiscard]] const Path& path() const noexcept override { return path_; }
  [[nodiscard]] bool is_in_place() const override { return !on_node_ || on_node_->is_in_place(); }

  [[nodiscard]] std::unique_ptr<RandomAccessFile> open(const std::string& name,
                                                       Io io) const override {
    if (is_on_node(name)) return on_node_->open(name, io);
    const auto found = std::ranges::find(received_, name, &FileInMemory::name);
    if (found != received_.end()) return std::make_unique<ReceivedFile>(found->content);
    if (stored_.empty()) fail_on(path_ / name, "open", ENOENT);
    // A step that is all on the nodes costs no request to the directory.
    if (!in_directory_) in_directory_ = storage_for(stored_).open_folder(stored_);
    return in_directory_->open(name, io);
  }

 private:
  Path path_;
  Path stored_;
  std::vector<FileInMemory> received_;
  std::unique_ptr<Folder> on_node_;
  std::set<std::string> names_;
  mutable std::unique_ptr<Folder> in_directory_;
};

}  // namespace

std::unique_ptr<CheckpointSource> open_tiered(const Path& directory, const Path& on_node,
                                              const Path& stored,
                                              std::vector<FileInMemory> received,
                                              const std::vector<std::uint8_t>& has_file) {
  auto folder = std::make_unique<TieredFolder>(directory, on_node, stored, std::move(received));
  const Manifest manifest = manifest_in(*folder);
  std::map<std::string, Reach> reach;
  for (std::size_t i = 0; i < manifest.files.size(); ++i) {
    const std::string& name = manifest.files[i].name;
    const bool is_elsewhere =
        i < has_file.size() && has_file[i] != 0 && i != manifest.metadata_file;
    const Reach off_node = is_elsewhere ? Reach::none : Reach::shared;
    reach[name] = folder->is_on_node(name) ? Reach::local : off_node;
  }
  return std::make_unique<CheckpointSource>(
      std::move(folder), [&](const FileRecord& file) { return reach[file.name]; });
}

}  // namespace headrace
