#include "thread_counter.h"

#include <link.h>

#include <map>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "base/errors.h"

namespace headrace::python {
namespace {

using WordsByModule = std::map<std::size_t, std::span<std::uint64_t>>;

// Returns the calling thread's storage of each loaded module that the thread has used.
WordsByModule thread_local_words() {
  const auto add = [](dl_phdr_info* module, std::size_t, void* all) {
    for (const auto& segment : std::span(module->dlpi_phdr, module->dlpi_phnum)) {
      if (segment.p_type != PT_TLS || module->dlpi_tls_data == nullptr) continue;
      if (segment.p_align < alignof(std::uint64_t)) continue;
      (*static_cast<WordsByModule*>(all))[module->dlpi_tls_modid] = {
          static_cast<std::uint64_t*>(module->dlpi_tls_data),
          segment.p_memsz / sizeof(std::uint64_t)};
    }
    return 0;
  };
  WordsByModule all;
  dl_iterate_phdr(add, &all);
  return all;
}

[[noreturn]] void fail_to_find_counter() {
  fail(Kind::invalid,
       "headrace cannot find autograd's count of nodes in this release of the framework, and needs "
       "it for a program on the host; add the operation with gradients disabled, or upgrade "
       "headrace");
}

}  // namespace

ThreadCounter::ThreadCounter(nb::object read, const nb::object& advance) : read_(std::move(read)) {
  constexpr int trials = 8;
  advance();
  const auto first = nb::cast<std::uint64_t>(read_());
  const WordsByModule words = thread_local_words();
  std::vector<std::pair<std::size_t, std::size_t>> places;
  for (const auto& [module, all] : words) {
    for (std::size_t index = 0; index < all.size(); ++index) {
      if (all[index] == first) places.emplace_back(module, index);
    }
  }
  for (int trial = 0; trial < trials; ++trial) {
    advance();
    const auto value = nb::cast<std::uint64_t>(read_());
    if (value == first) fail_to_find_counter();
    std::erase_if(places, [&](auto place) { return words.at(place.first)[place.second] != value; });
  }
  if (places.size() != 1) fail_to_find_counter();
  std::tie(module_, index_) = places.front();
}

std::uint64_t& ThreadCounter::here() const {
  thread_local std::pair<std::size_t, std::size_t> known_place;
  thread_local std::uint64_t* known = nullptr;
  if (known != nullptr && known_place == std::pair(module_, index_)) return *known;
  // A thread gets a module's storage when it first uses it.
  const auto value = nb::cast<std::uint64_t>(read_());
  const auto words = thread_local_words()[module_];
  if (index_ >= words.size() || words[index_] != value) fail_to_find_counter();
  known_place = {module_, index_};
  known = &words[index_];
  return *known;
}

}  // namespace headrace::python
