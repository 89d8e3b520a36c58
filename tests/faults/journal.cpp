#include "faults/journal.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <utility>

namespace headrace::test {

namespace fs = std::filesystem;

// It hears of a call before that is made, so it leaves out those that are bound to fail.
void Journal::note(const Call& call) {
  const Inode inode = find(call.path);
  const Inode parent = find(call.path.parent_path());
  if (inode == none) {
    if (parent == none || (call.name != "create" && call.name != "mkdir" && call.name != "symlink"))
      return;
    now_.push_back({.is_folder = call.name == "mkdir", .link_target = std::string(call.data)});
    add({.owner = parent, .links = {link(call.path, now_.size() - 1)}});
  } else if (call.name == "fsync") {
    add({.owner = inode, .is_sync = true});
  } else if (call.name == "write") {
    add({.owner = inode, .offset = call.offset, .data = std::string(call.data)});
  } else if (call.name == "ftruncate" || call.name == "fallocate") {
    add({.owner = inode, .resizes = true, .offset = call.offset});
  } else if (call.name == "remove" && now_[inode].names.empty()) {
    add({.owner = parent, .links = {link(call.path, none)}});
  } else if (call.name == "rename" || call.name == "exchange") {
    const Inode left = call.name == "exchange" ? find(call.target) : none;
    const Link gained = link(call.target, inode);
    add({.owner = gained.folder, .links = {link(call.path, left), gained}});
  }
}

void Journal::replay(std::size_t count, const std::function<bool()>& survives,
                     const fs::path& folder) const {
  std::vector<bool> kept(count);
  std::set<Inode> synced_later;
  for (std::size_t i = count; i-- > 0;) {
    const Change& change = changes_[i];
    if (change.is_sync) synced_later.insert(change.owner);
    const auto is_synced = [&](const Link& link) { return synced_later.contains(link.folder); };
    kept[i] = synced_later.contains(change.owner) || std::ranges::any_of(change.links, is_synced) ||
              survives();
  }
  Nodes nodes;
  for (const Node& node : now_) nodes.push_back({node.is_folder, node.link_target});
  for (std::size_t i = 0; i < count; ++i) {
    if (kept[i]) apply(changes_[i], nodes);
  }
  write_out(nodes, 0, folder);
}

Journal::Inode Journal::find(const fs::path& path) const {
  Inode inode = 0;
  for (const fs::path& part : path.lexically_relative(top_)) {
    if (part == "." || part.empty()) continue;
    const auto found = now_[inode].names.find(part);
    if (found == now_[inode].names.end()) return none;
    inode = found->second;
  }
  return inode;
}

Journal::Link Journal::link(const fs::path& path, Inode to) const {
  return {find(path.parent_path()), path.filename(), to};
}

void Journal::add(Change change) {
  apply(change, now_);
  changes_.push_back(std::move(change));
}

void Journal::apply(const Change& change, Nodes& nodes) {
  for (const auto& [folder, name, to] : change.links) {
    // An inode has one name, even if the change that took its last away was lost.
    for (Node& node : nodes) {
      std::erase_if(node.names, [&](const auto& each) { return each.second == to; });
    }
    nodes[folder].names.erase(name);
    if (to != none) nodes[folder].names[name] = to;
  }
  std::string& bytes = nodes[change.owner].bytes;
  if (change.resizes) bytes.resize(change.offset);
  if (change.data.empty()) return;
  bytes.resize(std::max(bytes.size(), change.offset + change.data.size()));
  bytes.replace(change.offset, change.data.size(), change.data);
}

void Journal::write_out(const Nodes& nodes, Inode inode, const fs::path& path) {
  if (!nodes[inode].link_target.empty()) return fs::create_symlink(nodes[inode].link_target, path);
  if (!nodes[inode].is_folder) {
    std::ofstream(path, std::ios::binary) << nodes[inode].bytes;
    return;
  }
  fs::create_directory(path);
  for (const auto& [name, child] : nodes[inode].names) write_out(nodes, child, path / name);
}

}  // namespace headrace::test
