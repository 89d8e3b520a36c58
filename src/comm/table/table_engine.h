// This file implements Engine on the C table of collectives.h.
#pragma once

#include <memory>

#include "comm/table/table_communicator.h"

namespace headrace {

// Returns an engine that calls a plug-in's table of collectives, and builds the missing collectives
// from the others.
std::unique_ptr<Engine> table_engine(std::shared_ptr<TableCommunicator> communicator);

}  // namespace headrace
