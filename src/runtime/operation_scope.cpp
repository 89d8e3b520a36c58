#include "runtime/operation_scope.h"

#include "base/errors.h"

namespace headrace {

std::vector<const StreamState*> OperationScope::runs() const {
  std::vector<const StreamState*> all;
  for (const OperationScope* scope = this; scope != nullptr; scope = scope->outer) {
    if (scope->run != nullptr) all.push_back(scope->run);
  }
  return all;
}

void refuse_inside_operation(std::string_view call) {
  if (OperationScope::current() == nullptr) return;
  fail(Kind::invalid, call,
       " cannot be called inside an operation of a program; call it before or after the run");
}

}  // namespace headrace
