// This file binds wait notices and rank ownership, for the parts of a rendezvous that are written
// in Python.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "base/rank_owner.h"
#include "base/wait_context.h"
#include "bindings.h"
#include "comm/common/wait_notice.h"
#include "rendezvous.h"

namespace headrace::python {
namespace {

Members whole_job(int rank, int size) {
  Members members{rank, std::vector<int>(static_cast<std::size_t>(size))};
  std::iota(members.job_ranks.begin(), members.job_ranks.end(), 0);
  return members;
}

}  // namespace

void bind_ranks(nb::module_& module) {
  module.def("wait_notice_delay",
             [] { return std::chrono::duration<double>(wait_notice_delay()).count(); });
  module.def("name_ranks", [](const std::vector<int>& ranks, int size) {
    return whole_job(0, size).name(ranks);
  });
  module.def("call_in_wait_context",
             [](const std::string& call, const std::string& explanation, const nb::callable& work) {
               const WaitContext context(call, explanation);
               return work();
             });
  nb::class_<WaitNotice>(module, "WaitNotice")
      .def(nb::init<>())
      .def("is_due",
           [](WaitNotice& self, double waited) { return self.is_due(duration_of(waited)); })
      .def("print", [](const WaitNotice& self, int rank, int size, const std::vector<int>& absent,
                       const std::string& call, double timeout, const std::string& explanation) {
        self.print(whole_job(rank, size), absent, call, duration_of(timeout), explanation);
      });
  mark_possible_rank();
  module.def("claim_rank", &claim_rank);
  module.def("find_rank_ancestors", [] {
    const RankAncestors found = find_rank_ancestors();
    return std::pair(found.owner, found.undecided);
  });
}

}  // namespace headrace::python
