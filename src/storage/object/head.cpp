#include "storage/object/head.h"

#include <algorithm>
#include <cerrno>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "base/errors.h"
#include "storage/storage.h"

namespace headrace {
namespace {

constexpr int head_version = 1;
constexpr std::size_t most_retired = 256;
constexpr std::int64_t most_deleted_drafts = 256;

// A writer deletes all that is under a prefix, so none may be the run itself, or lie outside it.
bool is_below_run(const std::string& prefix) {
  const auto is_odd = [](const Path& part) {
    return part.empty() || part == "/" || part == "." || part == "..";
  };
  return !prefix.empty() && std::ranges::none_of(Path(prefix), is_odd);
}

[[noreturn]] void refuse_head(const std::string& run, std::string_view why) {
  throw Error(Kind::storage, text("cannot read ", run, "/", head_name, ": ", why), EREMOTEIO);
}

}  // namespace

bool is_private_name(std::string_view name) {
  name = name.substr(0, name.find('/'));
  return name == ".headrace" || name == "_headrace";
}

std::string join_key(std::string_view key, std::string_view name) {
  return std::string(key).append(key.empty() || name.empty() ? "" : "/").append(name);
}

std::string random_token() {
  std::random_device source;
  return text(std::hex, std::setfill('0'), std::setw(8), source(), std::setw(8), source());
}

Head Head::parse(std::string_view content, const std::string& run) try {
  const auto stored = nlohmann::json::parse(content);
  if (stored.at("version").get<int>() > head_version)
    refuse_head(run, "a later release of headrace wrote it; upgrade to read it");
  Head head;
  head.run = run;
  head.nonce = stored.at("nonce");
  // In a copy of a run, the objects may have changed since. Only the links still mean something.
  const bool is_copy = stored.at("run") != run;
  for (const auto& [name, each] : stored.at("names").items()) {
    const Entry entry{each.value("prefix", ""), each.value("link", ""), each.value("draft", false),
                      each.value("deleted", std::int64_t{0})};
    if (entry.link.empty() && !is_below_run(entry.prefix))
      refuse_head(run, text("'", entry.prefix, "' is not below the run; delete the head"));
    if (!is_copy || !entry.link.empty()) head.names.emplace(name, entry);
  }
  if (is_copy) return head;
  stored.at("retired").get_to(head.retired);
  if (const auto& writer = stored.at("writer"); !writer.is_null()) {
    head.writer = {writer.at("id"), writer.at("host"), writer.at("machine"), writer.at("pid"),
                   writer.at("started")};
  }
  return head;
} catch (const nlohmann::json::exception&) {
  refuse_head(run, "it is damaged; stop any writer and delete it, which keeps the steps");
}

std::string Head::to_text() const {
  nlohmann::json stored{{"version", head_version}, {"run", run},
                        {"nonce", nonce},          {"writer", nullptr},
                        {"retired", retired},      {"names", nlohmann::json::object()}};
  if (writer) {
    stored["writer"] = {{"id", writer->id},
                        {"host", writer->host},
                        {"machine", writer->machine},
                        {"pid", writer->pid},
                        {"started", writer->started}};
  }
  for (const auto& [name, entry] : names) {
    auto& each = stored["names"][name];
    entry.link.empty() ? each["prefix"] = entry.prefix : each["link"] = entry.link;
    if (entry.is_draft) each["draft"] = true;
    if (entry.deleted != 0) each["deleted"] = entry.deleted;
  }
  return stored.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

const Head::Entry* Head::find(const std::string& name) const {
  const auto found = names.find(name);
  return found == names.end() ? nullptr : &found->second;
}

bool Head::claims(std::string_view prefix) const {
  return std::ranges::any_of(names, [&](const auto& each) { return each.second.prefix == prefix; });
}

void Head::set(const std::string& name, Entry entry) {
  if (entry.link.empty() && !is_private_name(name)) {
    entry = {entry.prefix};
    // A folder under its own name needs no entry. The latest keeps one, from which a reader can
    // tell that its listing is older than the head.
    std::erase_if(names, [](const auto& each) { return each.first == each.second.prefix; });
  }
  names.insert_or_assign(name, std::move(entry));
}

void Head::retire(const std::string& name) {
  const auto node = names.extract(name);
  if (!node || !node.mapped().link.empty()) return;
  retired.push_back(node.mapped().prefix);
  if (retired.size() > most_retired) retired.erase(retired.begin());
}

void Head::remove(const std::string& name) {
  const auto found = names.find(name);
  if (found == names.end() || !found->second.is_draft) return retire(name);
  std::int64_t latest = 0;
  for (const auto& [other, entry] : names) latest = std::max(latest, entry.deleted);
  found->second.deleted = latest + 1;
  const auto oldest = std::ranges::find_if(names, [&](const auto& each) {
    return each.second.deleted != 0 && each.second.deleted <= latest + 1 - most_deleted_drafts;
  });
  if (oldest != names.end()) retire(std::string(oldest->first));
}

}  // namespace headrace
