#pragma once

#include <memory>

#include "comm/table/table_communicator.h"

namespace headrace {

// Drives a table of collectives, and builds those that it lacks from those that it has.
std::unique_ptr<Engine> table_engine(std::shared_ptr<TableCommunicator> communicator);

}  // namespace headrace
